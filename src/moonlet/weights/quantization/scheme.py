"""What a quantization config says that the tensors themselves cannot."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import E2M1, ROW, WeightFormat
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames, PositiveInt, as_list

INTEGER_BITS = (2, 3, 4, 5, 6, 8)
FP8 = WeightFormat(8, torch.float32, ROW, fp8=True)
NVFP4 = WeightFormat(4, torch.float8_e4m3fn, 16, table=E2M1, super_size=ROW, super_dtype=torch.float32)
MXFP4 = WeightFormat(4, torch.float8_e8m0fnu, 32, table=E2M1)

GroupSize = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 means one group for all inputs
BlockShape = tuple[PositiveInt, PositiveInt]  # the outputs and the inputs that share a scale


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    group_sizes: frozenset[int] = frozenset()  # the last group may be short, so the number of scales does not tell
    block_rows: int = 128  # the outputs that share a block's scale
    symmetric: bool = False  # every zero point that is stored is the middle code
    desc_act: bool = False  # GPTQ's groups are scattered over the inputs
    gptq_version: int | None = None

    # These two are only for dummy weights. For real ones the tensors decide, since configs' lists are incomplete.
    format: WeightFormat | None = None
    unquantized: tuple[str, ...] = ()  # regular expressions that match from the start of a module's name

    def group_size(self, module: str, inputs: int, groups: int) -> int:
        """Returns the size that gives this many groups. A declared size that divides the inputs is preferred."""
        if groups == 1:
            return ROW
        for size in sorted(self.group_sizes, key=lambda size: inputs % size):
            if -(-inputs // size) == groups:
                return size
        if not groups or inputs % groups:
            raise LoadError(f"{module} has {groups} scales for {inputs} inputs, which config.json does not explain.")
        return inputs // groups


class QuantizationConfig(JsonConfig):
    """The settings that one quantizing tool writes."""

    def scheme(self) -> Scheme:
        """Raises for a format that moonlet does not read, so that it is refused before its download."""
        raise NotImplementedError


def unsupported(description: str) -> LoadError:
    return LoadError(
        f"This checkpoint is {description}, which moonlet does not read. It reads GGUF, GPTQ, AWQ, AutoRound, "
        "and the integer, FP8, NVFP4 and MXFP4 formats of compressed-tensors, ModelOpt and Quark."
    )


def declared_sizes(sizes: Iterable[object]) -> frozenset[int]:
    return frozenset(size for size in sizes if isinstance(size, int) and size > 0)


def narrowest(formats: Iterable[WeightFormat]) -> WeightFormat | None:
    """Where a checkpoint mixes formats, the narrowest is that of the experts, which are most of it."""
    return min(formats, key=lambda format: format.bits, default=None)


def patterns_containing(names: OneOrMoreNames | None) -> tuple[str, ...]:
    return tuple(rf"(.*\.)?{re.escape(name)}(\.|$)" for name in as_list(names))


def patterns_of_globs(globs: OneOrMoreNames | None) -> tuple[str, ...]:
    return tuple(fnmatch.translate(glob) for glob in as_list(globs))
