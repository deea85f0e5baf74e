"""The arguments on which a kernel meets the floor: those of a real call, made afresh for some number of tokens.

A maker takes the `Trial` and an argument of the real call, and returns what stands in for it. Weights have no maker,
so every trial reads the model's own.
"""

from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.interface import PAGE_SIZE, Heads, Ops, Paging
from moonlet.kernels.low_rank import NO_ADAPTER, LowRankTable, Segment
from moonlet.kernels.recurrent import DeltaInputs
from moonlet.kernels.reference import SlotCache
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import upload

Maker = Callable[["Trial", Any], Any]

_MOST_DECODED_KEYS = 2**20  # of all sequences together
_STATE_SLOTS = 8
_TABLE_ROWS = 256


class Trial:
    """Two trials with the same arguments and tokens draw the same numbers."""

    def __init__(self, ops: Ops, arguments: Mapping[str, Any], tokens: int) -> None:
        self.ops = ops
        self.arguments = arguments  # of the real call
        self.tokens = tokens
        self.context = 4096 if ops.platform.is_cuda else 48  # the keys in a long sequence; the interpreter is slow
        self.results: list[Tensor] = []
        self.host_random = np.random.default_rng(tokens)
        self._generator = torch.Generator(ops.device if ops.platform.is_cuda else "cpu").manual_seed(tokens)

    def random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return values.to(dtype).to(self.ops.device)

    def indices(self, values: Any) -> Tensor:
        return upload(np.array(values, np.int32), self.ops.device)

    def compared(self, tensor: Tensor) -> Tensor:
        """Notes a tensor that the op writes. It is compared row by row."""
        self.results.append(tensor)
        return tensor


def described_by(describe: Callable[[Any], Hashable]) -> Callable[[Maker], Maker]:
    """Gives a maker its own rule for which calls are alike, and so share a verdict."""

    def attach(maker: Maker) -> Maker:
        vars(maker)["describe"] = describe
        return maker

    return attach


def rows(trial: Trial, like: Tensor, size: float = 1.0, count: int | None = None) -> Tensor:
    """Returns random rows with the strides and the alignment of the real ones, which Triton compiles for."""
    count = count or trial.tokens
    extent = 1 + sum((length - 1) * stride for length, stride in zip(like.shape[1:], like.stride()[1:], strict=True))
    stride = max(like.stride(0), extent)
    offset = like.storage_offset() % 16
    memory = trial.random((int(offset) + count * stride,), like.dtype).mul_(size)
    return memory.as_strided((count, *like.shape[1:]), (stride, *like.stride()[1:]), offset)


def updated(trial: Trial, like: Tensor) -> Tensor:
    """Returns rows that the op reads and changes."""
    return trial.compared(rows(trial, like))


def output(trial: Trial, like: Tensor) -> Tensor:
    """Returns rows that the op writes or adds to. They start small, so as not to hide what is added."""
    return trial.compared(rows(trial, like, 2**-12))


def _without_heads(like: Tensor) -> Hashable:
    return like.dtype, like.ndim, like.shape[1:][-1:]


@described_by(_without_heads)
def any_heads(trial: Trial, like: Tensor) -> Tensor:
    """It is `rows` for a kernel that serves any number of heads with the same code."""
    return rows(trial, like)


@described_by(_without_heads)
def any_heads_output(trial: Trial, like: Tensor) -> Tensor:
    return output(trial, like)


def embedding_table(trial: Trial, like: Any) -> Any:
    """A table of floats may be a step's own rows, whose number varies and which a warm-up leaves undefined."""
    return rows(trial, like, count=_TABLE_ROWS) if isinstance(like, Tensor) else like


def token_ids(trial: Trial, like: Tensor) -> Tensor:
    """A few lie beyond the table, as those of other ranks do."""
    table = trial.arguments["table"]
    count = _TABLE_ROWS if isinstance(table, Tensor) else table.outputs
    return trial.indices(trial.arguments["first"] + trial.host_random.integers(0, count + count // 16, trial.tokens))


def positions(trial: Trial, like: Tensor) -> Tensor:
    return rows(trial, like, 30_000).abs_().floor_()


def chosen_experts(trial: Trial, like: Tensor) -> Tensor:
    """One expert lies beyond the stacks, as those of other ranks do."""
    top_k = like.shape[1]
    held = len(trial.arguments["down"].values) if "down" in trial.arguments else trial.arguments["table"].count
    count = max(held + 1, top_k)
    shuffled = trial.host_random.random((trial.tokens, count)).argsort(1)
    return trial.indices(trial.arguments["first"] + shuffled[:, :top_k])


@described_by(_without_heads)
def rows_or_ids(trial: Trial, like: Tensor) -> Tensor:
    """An adapter of an embedding takes token ids."""
    if like.is_floating_point():
        return rows(trial, like)
    table = trial.arguments["table"]
    return trial.indices(trial.arguments["first"] + trial.host_random.integers(0, table.inputs, trial.tokens))


@described_by(lambda table: (table.count, table.outputs, table.inputs, table.dtype, table.descriptors.shape[1]))
def adapters(trial: Trial, like: LowRankTable) -> LowRankTable:
    """Returns a table with two adapters of different ranks, since the real one may hold none yet."""
    shape = like.count, like.outputs, like.inputs
    table = LowRankTable(shape, 2, like.descriptors.shape[1], like.dtype, trial.ops.device)
    for slot, rank in enumerate((4, 20)):
        a = trial.random((like.count, rank, like.inputs), torch.float32)
        b = trial.random((like.count, like.outputs, rank), torch.float32)
        table.set_slot(slot, [Segment.pack(a, b, torch.full_like(a[..., 0], 0.1), 0, like.dtype)])
    return table


def adapter_slots(trial: Trial, like: Tensor) -> Tensor:
    return trial.indices([(1, NO_ADAPTER, 0)[token % 3] for token in range(trial.tokens)])


def peaked_scores(trial: Trial, like: Tensor) -> Tensor:
    """Few tokens then matter, so rounding seldom moves a pick to the next one."""
    return rows(trial, like, 8)


def sampling_settings(trial: Trial, like: Tensor) -> Tensor:
    kinds = [(0.7, 0.01, 40, 0.8), (0, 0, 1, 1), (1, 0, 9, 1), (1, 0, np.inf, 0.9), (0.8, 0, np.inf, 1)]
    settings = [(*kinds[row % len(kinds)], trial.host_random.random()) for row in range(trial.tokens)]
    return upload(np.array(settings, np.float64), trial.ops.device)


def first_keys(trial: Trial, like: Tensor) -> Tensor:
    """With `key_ends`, the tokens form two pictures, each of which sees all of itself."""
    return trial.indices([0 if token < trial.tokens // 4 else trial.tokens // 4 for token in range(trial.tokens)])


def key_ends(trial: Trial, like: Tensor) -> Tensor:
    border = trial.tokens // 4
    return trial.indices([border if token < border else trial.tokens for token in range(trial.tokens)])


def new_heads(trial: Trial, like: Heads) -> Heads:
    """The keys are not compared, since an implementation is free to change them."""
    q = None if like.q is None else updated(trial, like.q)
    v = None if like.v is None else rows(trial, like.v)
    return like._replace(k=rows(trial, like.k), v=v, q=q)


def empty_cache(trial: Trial, like: SlotCache) -> SlotCache:
    cache = _new_cache(trial, like, blocks(trial.tokens, PAGE_SIZE))
    for stored in _stored(cache):
        trial.compared(stored).view(torch.uint8).zero_()
    return cache


def shuffled_slots(trial: Trial, like: Tensor) -> Tensor:
    return trial.indices(trial.host_random.permutation(trial.tokens))


def full_cache(trial: Trial, like: SlotCache) -> SlotCache:
    cache = _new_cache(trial, like, cache_pages(trial))
    for stored in _stored(cache):
        stored.copy_(trial.random(stored.shape, stored.dtype))
    return cache


def only_decodes(paging: Paging) -> bool:
    return paging.decoding == len(paging.page_table)


@described_by(only_decodes)
def ragged_paging(trial: Trial, like: Paging) -> Paging:
    """A step that only decodes gets sequences of many lengths. Any other gets every kind that a padded step has."""
    tokens = trial.tokens
    context = trial.context + min(trial.arguments.get("window") or 0, trial.context)
    if only_decodes(like):
        longest = min(context, _MOST_DECODED_KEYS // tokens)
        counts = [1] * tokens
        cached = [longest, *trial.host_random.integers(0, longest, tokens - 1)]
    else:
        # They are a decoding sequence, a new prompt, a turn on a long prefix, and a sequence without tokens.
        counts = [1, tokens // 2, (tokens - 1) // 2, 0]
        cached = [context // 2, 0, context, 0]
    lengths = [before + 1 + index for before, count in zip(cached, counts, strict=True) for index in range(count)]
    table = trial.host_random.integers(0, cache_pages(trial), (len(counts), blocks(max(lengths), PAGE_SIZE)))
    starts = trial.indices([0, *accumulate(counts)])
    decoding = tokens if only_decodes(like) else 0
    return Paging(trial.indices([0] * tokens), trial.indices(lengths), starts, trial.indices(table), decoding)


def delta_inputs(trial: Trial, like: DeltaInputs) -> DeltaInputs:
    return DeltaInputs(*(rows(trial, each) for each in like))


def states(trial: Trial, like: Tensor) -> Tensor:
    return trial.compared(trial.random((_STATE_SLOTS, *like.shape[1:]), like.dtype))


@described_by(lambda batch: "states")
def state_batch(trial: Trial, like: StateBatch) -> StateBatch:
    """It has some decoding sequences, a prompt whose last row is tentative, and a sequence without tokens."""
    decoding = min(blocks(trial.tokens, 4), _STATE_SLOTS - 2)
    prompt = trial.tokens - decoding
    starts = [*range(decoding + 1), trial.tokens, trial.tokens]
    slots = trial.host_random.permutation(_STATE_SLOTS)[: decoding + 2]
    num_kept = [*[1] * decoding, max(0, prompt - 1), 0]
    return StateBatch(trial.indices(starts), trial.indices(slots), trial.indices(num_kept), decoding)


def cache_pages(trial: Trial) -> int:
    return 4 * trial.context // PAGE_SIZE


def _new_cache(trial: Trial, like: SlotCache, pages: int) -> SlotCache:
    _, heads, key_width = like.keys.shape
    return trial.ops.new_cache(PagedSpec(heads, key_width, like.values.shape[2], latent=like.latent), pages)


def _stored(cache: SlotCache) -> list[Tensor]:
    return [cache.keys] if cache.latent else [cache.keys, cache.values]
