"""The header of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader needs the whole file on disk, and makes an array of every token, which takes seconds.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from moonlet.common.errors import LoadError
from moonlet.weights.gguf.types import TYPES
from moonlet.weights.source import Shape

Metadata = dict[str, Any]

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for struct
_STRING, _ARRAY = 8, 9
_LARGEST_HEADER = 2**28  # the largest vocabularies take a twentieth of this


class TensorInfo(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: Shape  # in torch's order, which is the file's reversed
    path: Path
    offset: int

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // GGML_QUANT_SIZES[self.type][0] * self.block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    records: dict[str, TensorInfo]

    def under(self, prefix: str) -> Metadata:
        """Returns the metadata whose keys have this prefix, without the prefix."""
        return {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}


def read_header(file: IO[bytes], path: Path, size: int) -> Header:
    """`file` has `size` bytes. It is at `path`, or will be once it has been downloaded."""
    start = file.read(8)
    if start == b"version ":
        raise LoadError(f"{path.name} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.")
    if start not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
        raise LoadError(f"{path.name} is not a little-endian GGUF file of version 2 or 3.")

    reader = _HeaderReader(file, position=len(start), end=min(size, _LARGEST_HEADER))
    try:
        tensors, keys = reader.numbers("Q", 2)
        metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(keys)}
        records = [reader.record(path) for _ in range(tensors)]
        padding = -reader.position % metadata.get("general.alignment", 32)
    except EOFError:
        raise LoadError(f"{path.name} is cut off or damaged in its header; download it again.") from None
    except (KeyError, TypeError, ZeroDivisionError, RecursionError):
        raise LoadError(f"The header of {path.name} is damaged; download it again.") from None
    records = [record._replace(offset=reader.position + padding + record.offset) for record in records]
    if any(record.offset + record.nbytes > size for record in records):
        raise LoadError(f"{path.name} is cut off at {size:,} bytes; download it again.")
    return Header(metadata, {record.name: record for record in records})


@dataclass
class _HeaderReader:
    file: IO[bytes]
    position: int
    end: int

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.end:
            raise EOFError
        return self.file.read(count)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """A vocabulary and its merges are up to a million strings, so this loop calls no other method."""
        read = self.file.read
        strings = []
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            self.position += 8 + length
            if self.position > self.end:
                raise EOFError
            strings.append(read(length).decode("utf-8", "replace"))
        return strings

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_NUMBERS[kind])
        kind = self.number("I")
        count = self.number("Q")
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        return [self.value(kind) for _ in range(count)]

    def record(self, path: Path) -> TensorInfo:
        name = self.string()
        dimensions = self.number("I")
        shape = self.numbers("Q", dimensions)[::-1]
        number = self.number("I")
        offset = self.number("Q")
        if number not in TYPES:
            kind = next((type.name for type in GGMLQuantizationType if type == number), f"type {number}")
            raise LoadError(f"{name} of {path.name} is stored as {kind}, which moonlet does not read.")
        type = GGMLQuantizationType(number)
        if not shape or not all(shape) or shape[-1] % GGML_QUANT_SIZES[type][0]:
            raise LoadError(f"{name} of {path.name} has shape {list(shape)}, which {type.name} cannot have.")
        return TensorInfo(name, type, shape, path, offset)
