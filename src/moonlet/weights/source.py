"""Where a loader gets its tensors. Asking looks at headers only; the answer can then be read."""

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
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # powers of two, as the bytes that most tools save or as their own type


class StoredTensor(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> Shape: ...

    def read(self) -> Tensor: ...


class StoredMatrix(NamedTuple):
    format: WeightFormat  # of what is read
    read: Callable[[slice], Matrix]  # these rows
    widened_from: tuple[str, float] | None = None  # the type on disk and its bits for a weight, if reading widens it

    def on_disk(self, shape: tuple[int, int]) -> tuple[str, float]:
        """The name of its type, and its bits for a weight."""
        format = self.format
        kind = "FP" if format.fp8 or format.table == E2M1 else "int"
        return self.widened_from or (f"{kind}{format.bits}", 8 * format.nbytes(*shape) / math.prod(shape))


class Source(ABC):
    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> StoredTensor: ...

    @abstractmethod
    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        """A module is a tensor's name without `.weight`. It is read as `flattened`."""

    def has(self, module: str) -> bool:
        """Whether it stores a matrix that a checkpoint need not."""
        return False

    def locate(self, part: Part) -> Part:
        """The same weights, where they are stored under another name or in another arrangement."""
        return part

    def unquantized(self) -> "Source":
        """The source for weights that quantizing tools leave alone. Only made-up weights need telling."""
        return self

    def ignore(self, prefix: str) -> None:  # noqa: B027
        """Declare that tensors whose names start so are not needed."""

    def check_all_used(self) -> None:  # noqa: B027
        """Raise if there is a tensor that was neither asked for nor ignored."""


# Finds a module's matrix if it is stored in one format, which the tensors that are there tell.
# Configs' lists of what was left unquantized are incomplete.
Reader = Callable[["Stored", str, Shape], StoredMatrix | None]


class Stored(Source):
    """A checkpoint's tensors. One that is missing, misshapen or left over is an error."""

    def __init__(self, entries: Mapping[str, StoredTensor], *readers: Reader) -> None:
        self.entries, self._readers = entries, readers
        self._unused = set(entries)
        self._ignored: set[str] = set()
        self._matrices: dict[tuple[str, Shape], StoredMatrix] = {}  # each is asked for in both passes, and by each part

    def key(self, name: str) -> str:
        """What `entries` calls it."""
        return name

    def saved_name(self, key: str) -> str:
        return key

    def shape(self, name: str) -> Shape:
        """Empty if there is no such tensor."""
        return entry.shape if (entry := self.entries.get(self.key(name))) else ()

    def dtype(self, name: str) -> torch.dtype | None:
        return entry.dtype if (entry := self.entries.get(self.key(name))) else None

    def has(self, module: str) -> bool:
        return any(self.shape(f"{module}.{name}") for name in ("weight", "weight_packed", "qweight"))

    def optional(self, name: str, shape: Shape, dtypes: Collection[torch.dtype]) -> StoredTensor | None:
        return self.tensor(name, shape, dtypes) if self.dtype(name) else None

    def tensor(self, name: str, shape: Shape, dtypes: Collection[torch.dtype] = FLOATS) -> StoredTensor:
        entry = self.entries.get(key := self.key(name))
        if entry is None:
            raise LoadError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise LoadError(f"{name} has shape {list(entry.shape)}, but config.json calls for {list(shape)}.")
        if entry.dtype not in dtypes:
            raise LoadError(f"{name} is stored as {entry.dtype}, a format that moonlet does not read.")
        self._unused.discard(key)
        return entry

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        if (key := (module, shape)) not in self._matrices:
            self._matrices[key] = next(found for read in self._readers if (found := read(self, module, shape)))
        return self._matrices[key]

    def ignore(self, prefix: str) -> None:
        self._ignored.add(self.key(prefix))

    def check_all_used(self) -> None:
        lengths = {len(prefix) for prefix in self._ignored}  # there may be tens of thousands, of a few lengths
        if left := sorted(name for name in self._unused if not any(name[:n] in self._ignored for n in lengths)):
            first = self.saved_name(left[0])
            others = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint holds {first}{others}, which its config.json does not explain.")
