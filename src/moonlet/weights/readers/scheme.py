"""What a quantization config says that the tensors cannot."""

from dataclasses import dataclass

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import ROW, WeightFormat


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    group_sizes: frozenset[int] = frozenset()  # a last group may be short, so the number of scales does not tell
    block_rows: int = 128  # the outputs that share a block's scale
    symmetric: bool = False  # every zero point that is stored is the middle code
    desc_act: bool = False
    gptq_version: int | None = None

    # Only for making weights up. Real ones are told by their tensors, since these lists are incomplete.
    format: WeightFormat | None = None
    left_alone: tuple[str, ...] = ()  # patterns that match from the start of a module's name

    def group_size(self, module: str, inputs: int, groups: int) -> int:
        if groups == 1:
            return ROW
        sizes = sorted(self.group_sizes, key=lambda size: inputs % size)
        if declared := [size for size in sizes if -(-inputs // size) == groups]:
            return declared[0]
        if not groups or inputs % groups:
            raise LoadError(f"{module} has {groups} scales for {inputs} inputs, which config.json does not explain.")
        return inputs // groups
