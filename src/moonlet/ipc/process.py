"""Starts a child process that serves remote calls. Engines, ranks and media workers all start this way."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.rpc import Connection


class ChildProcess:
    """The child lives no longer than this process, or than this object. `__main__.py` is its program."""

    def __init__(self, server: str, target: object = None, environment: Mapping[str, str] | None = None) -> None:
        """`server` is "module:Class". The child makes one from its `Connection`, and calls go to its methods.

        The child's own calls go to `target`.
        """
        # The child must find what this process finds, even if a script has changed `sys.path`.
        import_path = [path for path in sys.path if path]
        environment = {**(environment or os.environ), "PYTHONPATH": os.pathsep.join(import_path)}
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps Python from adding the working folder, which may hold anyone's files, to that path.
            command = [sys.executable, "-P", "-m", "moonlet.ipc", server, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment
            )
        self.pid = self._process.pid
        self.channel = SocketChannel(ours)
        self.connection = Connection(self.channel, target)

    def poll(self) -> int | None:
        """Returns the exit status, or None while the child runs."""
        return self._process.poll()

    def describe_exit(self) -> str:
        """Waits for the child to end, and returns how it did, as "Killed" or "status 1"."""
        status = self._process.wait()
        return str(signal.strsignal(-status)) if status < 0 else f"status {status}"

    def kill(self) -> None:
        """Any thread may call this. The thread that receives from the child then finds its connection lost."""
        self._process.kill()
        self._process.wait()

    def close(self, grace_seconds: float = 0) -> None:
        """Gives the child some time to end by itself, and then kills it."""
        try:
            self._process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self.kill()
        self.channel.close()
        assert self._process.stdin
        self._process.stdin.close()
