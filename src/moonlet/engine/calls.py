"""The front's calls to its cores, and the replies that they wait for."""

import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from moonlet.common.errors import EngineError, MoonletError
from moonlet.engine.messages import NO_REPLY, Call, Command
from moonlet.engine.operations import Operation


class CoreCalls:
    """It needs no lock: the thread that pops a call from the dictionary settles it."""

    def __init__(self, send: Callable[[Command], object]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._pending: dict[int, Future[None]] = {}
        self._stopped: EngineError | None = None

    def call(self, operation: Operation) -> None:
        """Returns once every core has done it, or raises the error of one that could not."""
        id = next(self._ids)
        reply = self._pending[id] = Future[None]()
        if self._stopped:
            self.settle({id: self._stopped})
        else:
            self._send(Call(id, operation))
        reply.result()

    def notify(self, operation: Operation) -> None:
        """Does not wait, so the garbage collector may call it."""
        self._send(Call(NO_REPLY, operation))

    def settle(self, replies: Mapping[int, MoonletError | None]) -> None:
        for id, error in replies.items():
            reply = self._pending.pop(id, None)
            if reply and error:
                reply.set_exception(error)
            elif reply:
                reply.set_result(None)

    def stop(self, reason: EngineError) -> None:
        self._stopped = reason
        self.settle(dict.fromkeys(list(self._pending), reason))
