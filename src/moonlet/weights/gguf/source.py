"""A GGUF file's tensors under the original checkpoint's names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.tensors import GgufTensor
from moonlet.weights.part import ALL, Part, Shape
from moonlet.weights.source import FileSource, StoredMatrix

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\.\w+)")


class GgufSource(FileSource):
    """Some matrices are laid out so differently that renaming is not enough, and each part must be located."""

    def __init__(self, tensors: Mapping[str, GgufTensor], decoder: Config) -> None:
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
        """Locates one head's keys or values of MLA's `kv_b_proj`, which GGUF stores as two stacks.

        The converter transposed the keys' matrices before it quantized them, which is how decoding wants them.
        """
        heads = self._decoder["num_attention_heads"]
        key_width = self._decoder["qk_nope_head_dim"]
        value_width = self._decoder["v_head_dim"]
        latent_width = part.shape[1]
        head, start = divmod(part.rows.start, key_width + value_width)
        num_rows = part.rows.stop - part.rows.start
        assert part.inputs == ALL and (start, num_rows) in ((0, key_width), (key_width, value_width))
        if start == 0:
            module = part.module.replace("kv_b_proj", "k_b_proj")
            return Part(module, (heads, latent_width, key_width), index=head, transposed=not part.transposed)
        module = part.module.replace("kv_b_proj", "v_b_proj")
        return Part(module, (heads, value_width, latent_width), index=head, transposed=part.transposed)


def _gate_or_up(part: Part) -> Part:
    """Granite's checkpoint has the gate and up projections in one tensor, and its GGUF files have two."""
    count, outputs, hidden = part.shape
    width = outputs // 2
    start, stop, _ = part.outputs.indices(outputs)
    name, offset = ("gate", 0) if start < width else ("up", width)
    rows = slice(start - offset, stop - offset)
    return replace(part, module=f"{part.module}.{name}", shape=(count, width, hidden), outputs=rows)


def _read(tensors: Mapping[str, GgufTensor], source: FileSource, module: str, shape: Shape) -> StoredMatrix:
    name = f"{module}.weight"
    source.tensor(name, shape)  # this checks its shape and marks it as used
    return tensors[name].stored()
