"""The one encoding of messages between processes. It is msgspec's MessagePack, and nothing is ever pickled.

The receiver names the type that it expects, so a message cannot make it build anything else. Dataclasses, named tuples
and msgspec's structs are read by their annotations. NumPy arrays, ranges and moonlet's errors are added here.

A message is the length of the MessagePack part in 8 bytes, then that part, then the data of each array. Arrays start
at multiples of 16 bytes, so that they can be used in place.
"""

import array
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, get_origin

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder, Ext
from numpy.typing import NDArray

from moonlet.common.errors import MoonletError

ALIGNMENT = 16
_LENGTH_BYTES = 8
_ARRAY_EXTENSION = 1

Buffer = bytes | bytearray | memoryview


class CodecError(MoonletError):
    """A value cannot be encoded, or a message is not of the expected type."""


class _ArrayHeader(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the first array


def encode(value: object, prefix: bytes = b"") -> bytearray:
    """`prefix` goes before the message, which saves a copy. Its length must be a multiple of `ALIGNMENT`."""
    writer = _Writer()
    message = bytearray(prefix + bytes(_LENGTH_BYTES))
    start = len(message)
    try:
        Encoder(enc_hook=writer.convert).encode_into(value, message, start)  # in place, since a file may be large
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CodecError(f"A value cannot be sent to another process ({error}).") from None
    message[len(prefix) : start] = (len(message) - start).to_bytes(_LENGTH_BYTES, "little")
    message += bytes(-len(message) % ALIGNMENT)
    for buffer in writer.buffers:
        message += buffer
    return message


def decode(data: Buffer, expected: Any) -> Any:
    """Arrays in the result are views of `data`, and can be written to if it can."""
    view = memoryview(data)
    packed_end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    arrays = view[packed_end + -packed_end % ALIGNMENT :]

    def read_array(code: int, packed_header: memoryview) -> NDArray[Any]:
        header = msgspec.msgpack.decode(packed_header, type=_ArrayHeader)
        return np.frombuffer(arrays, header.dtype, math.prod(header.shape), header.offset).reshape(header.shape)

    # Lax mode takes 4e9 for a whole number, as Python programs write it.
    decoder = Decoder(expected, strict=False, dec_hook=_restore, ext_hook=read_array)
    try:
        return decoder.decode(view[_LENGTH_BYTES:packed_end])
    except (msgspec.DecodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CodecError(f"A message from another process cannot be read ({error}).") from None


class _Writer:
    """Converts the types that msgspec lacks, and collects the arrays of one message."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._size = 0
        # The spans of one media item share its array, which is sent once.
        self._headers: dict[int, Ext] = {}

    def convert(self, value: object) -> object:
        match value:
            case np.ndarray():
                if id(value) not in self._headers:
                    self._headers[id(value)] = self._add_array(value)
                return self._headers[id(value)]
            case np.generic() | array.array():
                return value.tolist()
            case range():
                return value.start, value.stop, value.step
            case MoonletError():
                return type(value).__name__, str(value), vars(value)
            case Mapping():
                return dict(value)
            case os.PathLike():
                return os.fspath(value)
        raise TypeError(f"it is a {type(value).__name__}")

    def _add_array(self, values: NDArray[Any]) -> Ext:
        if values.dtype.hasobject:
            raise TypeError("it is an array of objects")
        header = _ArrayHeader(values.dtype.str, values.shape, self._size)
        padding = bytes(-values.nbytes % ALIGNMENT)
        self.buffers += [values.ravel().view(np.uint8).data, padding]
        self._size += values.nbytes + len(padding)
        return Ext(_ARRAY_EXTENSION, msgspec.msgpack.encode(header))


def _restore(expected: Any, value: Any) -> Any:
    if expected is range:
        return range(*value)
    if get_origin(expected) is None and issubclass(expected, MoonletError):
        return _restore_error(expected, *value)
    return value  # an array is already built, and msgspec checks that it is what was expected


def _restore_error(base: type[MoonletError], name: str, message: str, attributes: dict[str, Any]) -> MoonletError:
    """An error of a class that this process has not imported becomes one of the `base` class."""
    error_class = next((each for each in _subclasses(base) if each.__name__ == name), base)
    error = error_class.__new__(error_class, message)  # `__init__` would add the field to the message again
    vars(error).update(attributes)
    return error


def _subclasses(base: type[MoonletError]) -> Iterator[type[MoonletError]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
