"""The program of the process that `EngineProcess` starts. It lives no longer than its parent."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from moonlet.common.errors import EngineError, MoonletError

if TYPE_CHECKING:
    from moonlet.engine.messages import CoreClient


class _Parent:
    """Stands for the front."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def deliver(self, message: object) -> None:
        """This waits if the front is far behind, which keeps the core from running away from it."""
        with self._lock, contextlib.suppress(OSError):
            self._connection.send(message)

    stop = deliver

    def listen(self, loaded: "Future[CoreClient]") -> NoReturn:
        try:
            while True:
                for command in self._connection.recv():
                    if command is None:
                        return loaded.result().close()  # type: ignore[misc]
                    if isinstance(command, str):
                        return loaded.result().abort(command)  # type: ignore[misc]
                    loaded.result().send(command)
        finally:
            os._exit(0)  # without the clean-up, in which a thread that is stuck in a step would hang


def main() -> None:
    for each in signal.SIGINT, signal.SIGTERM:  # they may reach the whole group, and the parent decides what follows
        signal.signal(each, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    connection = Connection(int(sys.argv[1]))
    (settings, process), parent, loaded = connection.recv(), _Parent(connection), Future["CoreClient"]()
    listener = threading.Thread(target=parent.listen, args=(loaded,), daemon=True)
    listener.start()  # before the seconds that importing torch takes

    from moonlet.engine.loop import EngineLoop
    from moonlet.loading.model_spec import ModelSpec

    try:
        loaded.set_result(loop := EngineLoop(ModelSpec.of(settings), parent, process))
    except MoonletError as error:
        parent.stop(EngineError(str(error)))
    else:
        gc.freeze()  # so that collections, which pause every stream, skip all that was loaded
        parent.deliver(loop.info)
    listener.join()


if __name__ == "__main__":
    main()
