"""Finds the native libraries and calls into them. `native/library.cpp` is the other side."""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moonlet.config.device import INSTRUCTION_SETS
from moonlet.kernels import cpu

# One 8-byte field of an op's arguments. A tensor stands for its address, None for a null pointer.
Field = int | float | Tensor | None

VARIANTS = "small", "large", "matrix"


class CpuTuning(NamedTuple):
    """As in tuning.h."""

    near_vectors: int = 8
    streams: int = 4
    variant: str = "small"


class Library:
    def __init__(self, instruction_set: str) -> None:
        """Raises OSError if the library is missing or will not load."""
        name = f"lib{instruction_set}.so"
        # An editable install keeps the built files in a second folder of the package.
        candidates = [Path(folder, name) for folder in cpu.__path__]
        found = [path for path in candidates if path.exists()]
        if not found:
            raise OSError(f"{name} was not built")
        self.instruction_set = instruction_set
        self.path = found[0]
        self._dll = ctypes.CDLL(str(found[0]))
        self._dll.moonlet_run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64
        self._dll.moonlet_run.restype = None
        self._dll.moonlet_supports.restype = ctypes.c_bool
        self._headers: dict[str, tuple[int, int]] = {}
        try:
            self.lanes = ctypes.c_int64.in_dll(self._dll, "moonlet_lanes").value
            self.prefers_shorts = ctypes.c_bool.in_dll(self._dll, "moonlet_prefers_shorts").value
            self.has_dots = ctypes.c_bool.in_dll(self._dll, "moonlet_has_dots").value
        except ValueError:
            raise OSError(f"{name} was built from another version of moonlet") from None

    def encode(self, op: str, fields: tuple[Field, ...]) -> bytes:
        """One instruction of a program: the op's address and size, then its arguments."""
        if op not in self._headers:
            address, size = (ctypes.c_int64 * 2).in_dll(self._dll, f"moonlet_{op}")
            self._headers[op] = address, size
        address, size = self._headers[op]
        if size != 8 * len(fields):
            raise OSError(f"lib{self.instruction_set}.so was built from another version of moonlet")
        layout = "".join(["d" if type(field) is float else "q" for field in fields])
        numbers = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
        return struct.pack("qq" + layout, address, size, *numbers)

    def run(self, program: bytes, threads: int) -> None:
        """Run instructions back to back on this thread and its helpers, without the GIL."""
        self._dll.moonlet_run(program, len(program), threads)

    def supports(self, instruction_set: str) -> bool:
        return all(self._dll.moonlet_supports(flag.encode()) for flag in INSTRUCTION_SETS[instruction_set].split())


def usable_instruction_sets() -> list[str]:
    """Those that this processor has, fastest first."""
    return list(filter(Library("portable").supports, INSTRUCTION_SETS))
