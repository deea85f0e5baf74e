"""Where a loader gets its tensors. Asking for one looks only at headers, and the answer can then be read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import E2M1, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import Part
from moonlet.weights.part import Shape as Shape

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # scales that are powers of two; most tools save them as plain bytes


class StoredTensor(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> Shape: ...

    def read(self) -> Tensor: ...


class DerivedTensor(NamedTuple):
    """A tensor that is made from stored ones when it is read."""

    dtype: torch.dtype
    shape: Shape
    read: Callable[[], Tensor]


class StoredMatrix(NamedTuple):
    format: WeightFormat  # the format that `read` returns
    read: Callable[[slice], Matrix]  # takes the rows that are wanted
    widened_from: tuple[str, float] | None = None  # what `on_disk` returns, if the file has a narrower format

    def on_disk(self, shape: tuple[int, int]) -> tuple[str, float]:
        """Returns the name of the format in the file, and its bits per weight."""
        return self.widened_from or (format_name(self.format), 8 * self.format.nbytes(*shape) / math.prod(shape))


def format_name(format: WeightFormat) -> str:
    """bfloat16 and float16 share a name, because a CPU's kernels may hold either as int16."""
    if not format.quantized:
        return "16-bit" if format.bits == 16 else "float32"
    kind = "FP" if format.fp8 or format.table == E2M1 else "int"
    return f"{kind}{format.bits}"


class Source(ABC):
    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> StoredTensor: ...

    @abstractmethod
    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        """A module is a tensor's name without `.weight`. The matrix is read in its `flattened` shape."""

    def has(self, module: str) -> bool:
        """Returns whether an optional matrix is stored."""
        return False

    def locate(self, part: Part) -> Part:
        """Returns the same weights where they are stored, which may be under another name or in another layout."""
        return part

    def unquantized(self) -> "Source":
        """Returns the source for weights that quantizing tools leave alone. Only dummy weights need to be told."""
        return self

    def ignore(self, prefix: str) -> None:  # noqa: B027
        """Declares that the tensors whose names start so are not needed."""

    def check_all_used(self) -> None:  # noqa: B027
        """Raises if there is a tensor that was neither asked for nor ignored."""


# A reader returns a module's matrix if its tensors are in the reader's format, and None otherwise.
# The tensors decide that, because configs' lists of what was left unquantized are incomplete.
FormatReader = Callable[["FileSource", str, Shape], StoredMatrix | None]


class FileSource(Source):
    """The tensors in a checkpoint's files. One that is missing, misshapen or left over is an error."""

    def __init__(self, entries: Mapping[str, StoredTensor], *readers: FormatReader) -> None:
        self.entries = entries
        self._readers = readers
        self._unused = set(entries)
        self._ignored_prefixes: set[str] = set()
        self._matrices: dict[tuple[str, Shape], StoredMatrix] = {}  # each is asked for many times

    def key(self, name: str) -> str:
        """Returns the key in `entries` for the name that a network uses."""
        return name

    def saved_name(self, key: str) -> str:
        """Returns the name in the file for a key in `entries`."""
        return key

    def shape(self, name: str) -> Shape:
        """Returns an empty shape if there is no such tensor."""
        entry = self.entries.get(self.key(name))
        return entry.shape if entry else ()

    def dtype(self, name: str) -> torch.dtype | None:
        entry = self.entries.get(self.key(name))
        return entry.dtype if entry else None

    def has(self, module: str) -> bool:
        return any(self.shape(f"{module}.{name}") for name in ("weight", "weight_packed", "qweight"))

    def optional(self, name: str, shape: Shape, dtypes: Collection[torch.dtype]) -> StoredTensor | None:
        return self.tensor(name, shape, dtypes) if self.dtype(name) else None

    def tensor(self, name: str, shape: Shape, dtypes: Collection[torch.dtype] = FLOATS) -> StoredTensor:
        key = self.key(name)
        entry = self.entries.get(key)
        if entry is None:
            raise LoadError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise LoadError(f"{name} has shape {list(entry.shape)}, but config.json calls for {list(shape)}.")
        if entry.dtype not in dtypes:
            raise LoadError(f"{name} is stored as {entry.dtype}, a format that moonlet does not read.")
        self._unused.discard(key)
        return entry

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        if (module, shape) not in self._matrices:
            results = (read(self, module, shape) for read in self._readers)
            self._matrices[module, shape] = next(filter(None, results))  # the last reader takes all or raises
        return self._matrices[module, shape]

    def ignore(self, prefix: str) -> None:
        self._ignored_prefixes.add(self.key(prefix))

    def check_all_used(self) -> None:
        # There may be tens of thousands of prefixes, but they have only a few lengths.
        lengths = {len(prefix) for prefix in self._ignored_prefixes}
        left_over = sorted(
            key for key in self._unused if not any(key[:length] in self._ignored_prefixes for length in lengths)
        )
        if left_over:
            first = self.saved_name(left_over[0])
            others = f" and {len(left_over) - 1:,} more" if len(left_over) > 1 else ""
            raise LoadError(f"The checkpoint holds {first}{others}, which its config.json does not explain.")
