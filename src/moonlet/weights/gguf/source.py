"""A GGUF file's tensors under the makers' names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.tensors import Weights
from moonlet.weights.part import ALL, Part, Shape
from moonlet.weights.source import FileSource, StoredMatrix

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\.\w+)")


class GgufSource(FileSource):
    """Some matrices are arranged so differently that they could not stay packed under the makers' names."""

    def __init__(self, tensors: Mapping[str, Weights], decoder: Config) -> None:
        super().__init__(tensors, partial(_read, tensors))
        self._decoder = decoder

    def locate(self, part: Part) -> Part:
        if expert := _EXPERT.fullmatch(part.module):
            count = self._decoder.get("num_experts") or self._decoder["n_routed_experts"]
            return replace(part, module=expert[1] + expert[3], shape=(count, *part.shape), index=int(expert[2]))
        if part.module.endswith(".input_linear"):
            return _gate_or_up(part)
        if part.module.endswith(".kv_b_proj") and f"{part.module}.weight" not in self.entries:
            return self._key_or_value(part)
        return part

    def _key_or_value(self, part: Part) -> Part:
        """One head's. The keys' matrices were transposed before they were quantized, as decoding wants them."""
        heads, keys, values = (self._decoder[k] for k in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
        (head, start), latent = divmod(part.rows.start, keys + values), part.shape[1]
        assert (start, part.rows.stop - part.rows.start, part.inputs) in ((0, keys, ALL), (keys, values, ALL))
        name, shape = ("v_b_proj", (heads, values, latent)) if start else ("k_b_proj", (heads, latent, keys))
        return Part(part.module.replace("kv_b_proj", name), shape, index=head, transposed=part.transposed ^ (not start))


def _gate_or_up(part: Part) -> Part:
    """Granite keeps both in one tensor."""
    (count, both, hidden), (start, stop, _) = part.shape, part.outputs.indices(part.shape[1])
    name, first = ("gate", 0) if start < both // 2 else ("up", both // 2)
    outputs = slice(start - first, stop - first)
    return replace(part, module=f"{part.module}.{name}", shape=(count, both // 2, hidden), outputs=outputs)


def _read(tensors: Mapping[str, Weights], stored: FileSource, module: str, shape: Shape) -> StoredMatrix:
    stored.tensor(name := f"{module}.weight", shape)  # which checks it
    return tensors[name].stored()
