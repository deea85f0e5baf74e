"""Remote procedure calls over a channel, in both directions.

A caller names the method itself, as in `connection.call(Worker.execute, output)`. The method's annotations give the
types of its arguments and of its result. Only methods marked with `@remote` can be called.
"""

import itertools
import logging
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, get_type_hints

from moonlet.common.errors import EngineError, MoonletError
from moonlet.ipc.channel import Channel
from moonlet.ipc.codec import CodecError, decode, encode

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")
Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")

_HEADER = struct.Struct("<BQ39s")  # a message's kind, the id of its call, and the method's name


class _MessageKind(IntEnum):
    NOTIFICATION = 0
    CALL = 1
    RESULT = 2
    ERROR = 3


class _Signature(NamedTuple):
    arguments: Any  # a tuple type
    result: Any


def remote(method: Method) -> Method:
    """Lets another process call this method. Every argument must be annotated, and is passed by position."""
    vars(method)["is_remote"] = True
    return method


class Connection:
    """One end of a channel. Any thread may call, and one thread at a time runs `serve`, `receive` or `wait`."""

    def __init__(self, channel: Channel, target: object = None) -> None:
        """The other side's calls go to the methods of `target`."""
        self.target = target
        self.channel = channel
        self._ids = itertools.count()
        self._pending: dict[int, tuple[Future[Any], Any]] = {}  # each with the type of its result
        self._lock = threading.Lock()
        self._lost: OSError | None = None
        self._stopping = False

    def notify(self, method: Callable[[Any, *Arguments], object], *arguments: *Arguments) -> None:
        """Calls without a reply. If the method raises, the error ends the other side's `serve`."""
        self._send(_MessageKind.NOTIFICATION, 0, arguments, method.__name__)

    def call(self, method: Callable[[Any, *Arguments], Result], *arguments: *Arguments) -> Future[Result]:
        """The future gets the method's result or its error, or an `OSError` if the connection is lost first."""
        future = Future[Result]()
        id = next(self._ids)
        with self._lock:
            if self._lost:
                future.set_exception(self._lost)
                return future
            self._pending[id] = future, _signature(method).result
        try:
            self._send(_MessageKind.CALL, id, arguments, method.__name__)
        except (OSError, CodecError) as error:
            if self._pending.pop(id, None):
                future.set_exception(error)
        return future

    def wait(self, future: Future[Result]) -> Result:
        """Receives until the call has its reply. It is for a caller that has no thread in `serve`."""
        while not future.done():
            self.receive()
        return future.result()

    def serve(self) -> OSError | None:
        """Receives until a method calls `stop_serving`, or until the connection is lost. It then returns the cause."""
        try:
            while not self._stopping:
                self.receive()
        except OSError as error:
            if error is not self._lost:  # a method has raised it
                raise
            return error
        return None

    def stop_serving(self) -> None:
        self._stopping = True

    def receive(self) -> None:
        """Handles the next message. A call runs on this thread. Raises an `OSError` if the connection is lost."""
        try:
            data = self.channel.receive()
            if len(data) < _HEADER.size or data[0] > max(_MessageKind):
                raise ConnectionError("what came is not a message of moonlet's")
        except OSError as error:
            self._fail_pending(error)
            raise
        kind, id, padded_name = _HEADER.unpack_from(data)
        name = padded_name.rstrip(b"\0").decode(errors="replace")
        body = memoryview(data)[_HEADER.size :]
        del data  # so that `_run` can free it
        if kind == _MessageKind.NOTIFICATION:
            self._run(name, body)
        elif kind == _MessageKind.CALL:
            self._answer(id, partial(self._run, name, body))
        else:
            self._settle(id, body, failed=kind == _MessageKind.ERROR)

    def _send(self, kind: _MessageKind, id: int, value: object, name: str = "") -> None:
        self.channel.send(encode(value, prefix=_HEADER.pack(kind, id, name.encode())))

    def _run(self, name: str, body: memoryview) -> object:
        method: Any = getattr(type(self.target), name, None)
        if not getattr(method, "is_remote", False):
            raise CodecError(f"There is no remote method {name!r}.")
        arguments = decode(body, _signature(method).arguments)
        body.release()  # a large file would otherwise be held twice while the method runs. Arrays keep their own views
        return method(self.target, *arguments)

    def _answer(self, id: int, run: Callable[[], object]) -> None:
        try:
            reply = encode(run(), prefix=_HEADER.pack(_MessageKind.RESULT, id, b""))
        except Exception as error:
            reply = encode(_sendable(error), prefix=_HEADER.pack(_MessageKind.ERROR, id, b""))
        try:
            self.channel.send(reply)
        except OSError as error:
            self._fail_pending(error)
            raise

    def _settle(self, id: int, body: memoryview, failed: bool) -> None:
        pending = self._pending.pop(id, None)
        if pending is None:
            return
        future, result_type = pending
        try:
            value = decode(body, MoonletError if failed else result_type)
        except CodecError as error:
            future.set_exception(error)
            return
        if failed:
            future.set_exception(value)
        else:
            future.set_result(value)

    def _fail_pending(self, error: OSError) -> None:
        with self._lock:
            self._lost = error
            ids = list(self._pending)
        for id in ids:
            pending = self._pending.pop(id, None)
            if pending:
                pending[0].set_exception(error)


def _sendable(error: Exception) -> MoonletError:
    if isinstance(error, MoonletError):
        return error
    log.error("A call from another process failed.", exc_info=error)
    return EngineError(f"A call to another process failed ({type(error).__name__}); the log has the cause.")


@cache
def _signature(method: Callable[..., Any]) -> _Signature:
    annotations = get_type_hints(method)
    result = annotations.pop("return")
    return _Signature(tuple.__class_getitem__(tuple(annotations.values())), result)
