"""The engine's messages over TCP, as JSON and arrays of numbers.

Nothing is unpickled. A message can name only the classes of plain data that are listed here.
"""

import contextlib
import dataclasses
import os
import socket
import threading
from collections.abc import Mapping
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import EngineError
from moonlet.common.sampling import RequestOutputKind, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.distributed.messages import Message
from moonlet.engine import messages
from moonlet.inputs.prompt import MediaItem, Prompt, Span
from moonlet.worker.rules import Node, TokenRules

_Arrays = dict[str, NDArray[Any]]

_NAMED = [each for each in vars(messages).values() if dataclasses.is_dataclass(each) or hasattr(each, "_fields")]
_INNER = [
    *get_type_hints(EngineConfig).values(),
    MediaItem,
    Node,
    Prompt,
    SamplingParams,
    EngineConfig,
    Span,
    TokenRules,
]
_RECORDS: dict[str, Any] = {each.__name__: each for each in (*_NAMED, *_INNER)}
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, dict)}
_SCALARS: dict[str, Any] = {each.__name__: each for each in (range, EngineError, RequestOutputKind)}

_SILENT_SECONDS = 20  # after which the other machine counts as gone. Its kernel answers, however busy its programs are


class Wire:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5}
        for option, value in (options | {socket.TCP_USER_TIMEOUT: 1000 * _SILENT_SECONDS}).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: object) -> None:
        try:
            data = encode(message)
        except TypeError:
            self.close()  # or the other side would wait for it for ever
            raise
        with self._sending:
            self._socket.sendall(len(data).to_bytes(8, "little") + data)

    def recv(self, most: int = 2**36) -> Any:
        """Raises an OSError at the connection's end, and for what is not a message of at `most` so many bytes."""
        if (size := int.from_bytes(self._read(8), "little")) > most:
            raise ConnectionError("what came is not a message of moonlet's")
        try:
            return decode(self._read(size))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ConnectionError(f"a message could not be read: {error!r}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # this wakes the thread that receives
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            if not (count := self._socket.recv_into(memoryview(data)[done:])):
                raise ConnectionError("it was closed")
            done += count
        return data


def encode(message: object) -> bytearray:
    arrays: _Arrays = {}
    return Message("", [_plain(message, arrays)], arrays).encode()


def decode(data: bytearray) -> Any:
    _, [value], arrays = Message.decode(data)
    return _built(value, arrays)


def _plain(value: Any, arrays: _Arrays) -> Any:
    """JSON's scalars stand for themselves, and all else becomes a list of its kind and its parts."""
    if value is None or isinstance(value, int | float | str):
        return value
    if _RECORDS.get(kind := type(value).__name__) is type(value):
        fields = value._asdict() if hasattr(value, "_fields") else vars(value)
        return [kind, {name: _plain(field, arrays) for name, field in fields.items()}]
    match value:
        case np.ndarray() | bytes():  # by identity, since the spans of an item share its data
            arrays[name := str(id(value))] = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
            return ["bytes" if isinstance(value, bytes) else "array", name]
        case Mapping():
            return ["dict", [_plain(pair, arrays) for pair in value.items()]]
        case range():
            return [kind, [value.start, value.stop, value.step]]
        case EngineError():
            return ["EngineError", [str(value)]]
        case RequestOutputKind():
            return [kind, [value.value]]
        case np.generic():
            return value.item()
        case os.PathLike():
            return os.fspath(value)
    if kind not in _COLLECTIONS:
        raise TypeError(f"a {kind} cannot go to another machine")
    return [kind, [each if type(each) is int else _plain(each, arrays) for each in value]]


def _built(value: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    if not isinstance(value, list):
        return value
    kind, parts = value
    if kind in ("array", "bytes"):
        return arrays[parts] if kind == "array" else arrays[parts].tobytes()
    if kind in _SCALARS:
        return _SCALARS[kind](*parts)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]([each if type(each) is int else _built(each, arrays) for each in parts])
    record, fields = _RECORDS[kind], {name: _built(field, arrays) for name, field in dict(parts).items()}
    if issubclass(record, tuple):
        return record(**fields)
    vars(built := object.__new__(record)).update(fields)
    return built
