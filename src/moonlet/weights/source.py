"""Where a loader gets its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from moonlet.errors import LoadError
from moonlet.kernels.matrix import Matrix
from moonlet.weights.files import Entry

Shape = tuple[int, ...]

# The type of a `Matrix`'s values, which tells its format.
INT8, INT4 = torch.int8, torch.uint8
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Source(ABC):
    """The `check` methods look at headers only. A module is a tensor's name without `.weight`."""

    @abstractmethod
    def check_tensor(self, name: str, shape: Shape) -> torch.dtype: ...

    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> Tensor: ...

    @abstractmethod
    def check_matrix(self, module: str, shape: Shape) -> torch.dtype:
        """The type of the values that `matrix` will return."""

    @abstractmethod
    def matrix(self, module: str, shape: Shape) -> Matrix:
        """The module's weights with all dimensions after the first as the inputs."""

    @abstractmethod
    def ignore(self, prefix: str) -> None:
        """Declare that tensors whose names start so are not needed."""

    @abstractmethod
    def check_all_used(self) -> None: ...


class Stored(Source):
    """A checkpoint's tensors. One that is missing, misshapen or left over is an error."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._unused = set(entries)
        self._ignored: set[str] = set()

    def check_tensor(self, name: str, shape: Shape) -> torch.dtype:
        return self._entry(name, shape, FLOATS).dtype

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return self._entry(name, shape, FLOATS).read()

    def check_matrix(self, module: str, shape: Shape) -> torch.dtype:
        return self.check_tensor(f"{module}.weight", shape)

    def matrix(self, module: str, shape: Shape) -> Matrix:
        return Matrix(self.tensor(f"{module}.weight", shape).flatten(1))

    def ignore(self, prefix: str) -> None:
        self._ignored.add(prefix)

    def check_all_used(self) -> None:
        ignored = tuple(self._ignored)
        if left := sorted(name for name in self._unused if not name.startswith(ignored)):
            others = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint holds {left[0]}{others}, which its config.json does not explain.")

    def _entry(self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise LoadError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise LoadError(f"{name} has shape {list(entry.shape)}, but config.json calls for {list(shape)}.")
        if entry.dtype not in dtypes:
            raise LoadError(f"{name} is stored as {entry.dtype}, a format that moonlet does not read.")
        self._unused.discard(name)
        return entry
