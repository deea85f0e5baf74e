"""Presents gpt-oss's experts as three ordinary stacks, `gate_proj`, `up_proj` and `down_proj`, as GGUF stores them.

Its checkpoints alternate the gate's and the up projection's outputs in one tensor. In 16 bits they have the inputs
first, and in MXFP4 they have `blocks` of 32 codes with their `scales`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moonlet.weights.source import DerivedTensor, StoredTensor

_MARK = "experts.gate_up_proj_bias"  # no other family has this tensor

Rearrange = Callable[[Tensor], Tensor]

# By the ending of a stored name: the usual ending, and how to get a tensor that has experts and then outputs.
_KINDS: dict[str, tuple[str, Rearrange]] = {
    ".weight": ("weight", lambda stored: stored.transpose(1, -1)),
    "_bias": ("bias", lambda stored: stored),
    "_blocks": ("weight_packed", lambda stored: stored.flatten(2)),
    "_scales": ("weight_scale", lambda stored: stored),
}
_PROJECTIONS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}


def split_gpt_oss_experts(entries: dict[str, StoredTensor]) -> None:
    for mark in [name for name in entries if name.endswith(_MARK)]:
        experts = mark.removesuffix(".gate_up_proj_bias")
        for stored_name, projections in _PROJECTIONS.items():
            for ending, (kind, rearrange) in _KINDS.items():
                if stored := entries.pop(f"{experts}.{stored_name}{ending}", None):
                    for name, outputs in projections.items():
                        entries[f"{experts}.{name}.{kind}"] = _some_outputs(stored, rearrange, outputs)


def _some_outputs(stored: StoredTensor, rearrange: Rearrange, outputs: slice) -> StoredTensor:
    try:
        shape = rearrange(torch.empty(stored.shape, device="meta"))[:, outputs].shape
    except IndexError:  # It has too few dimensions, which the loader reports by its name.
        return stored
    return DerivedTensor(stored.dtype, tuple(shape), lambda: rearrange(stored.read())[:, outputs])
