"""The program of every process that `ChildProcess` starts."""

import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
import traceback


def main(server: str, descriptor: str) -> None:
    # These signals may reach the whole process group, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()  # before the imports, which may take seconds
    logging.basicConfig(format="%(message)s")

    from moonlet.ipc.channel import SocketChannel
    from moonlet.ipc.rpc import Connection

    os.set_inheritable(int(descriptor), False)
    connection = Connection(SocketChannel(socket.socket(fileno=int(descriptor))))
    connection.target = pkgutil.resolve_name(server)(connection)
    connection.serve()


def _exit_with_parent() -> None:
    """The parent never writes to our standard input, so this read returns only when the parent is gone."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    # `_exit` skips the interpreter's clean-up, which would hang on a thread that is stuck in a step.
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
