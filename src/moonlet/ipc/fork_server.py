"""Starts children in milliseconds, by forking a process that has already imported their code.

A new interpreter needs seconds to import torch. The process that is forked does nothing but import and fork, so it has
no OpenMP team, no CUDA context and no lock that a child could inherit in a bad state.
"""

import contextlib
import gc
import os
import pkgutil
import signal
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

import psutil

from moonlet.common.errors import MoonletError
from moonlet.ipc.__main__ import main as serve_parent
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.process import ChildProcess
from moonlet.ipc.rpc import Connection, remote

_POLL_SECONDS = 0.002


class ForkServer:
    """Any thread may use it. If its process dies, the children live on, and the next one gets a new process."""

    def __init__(self, server: str, modules: list[str]) -> None:
        """`server` is as for `ChildProcess`. `modules` are those that the children would import later."""
        self._server = server
        self._modules = [server, *modules]
        self._lock = threading.Lock()
        self._helpers = [self._start_helper()]  # a child ends when the object of its helper does, so all are kept

    def fork(self) -> "ForkedProcess":
        with self._lock:
            if self._helpers[-1].poll() is not None:
                self._helpers.append(self._start_helper())
            helper = self._helpers[-1]
            ours, theirs = socket.socketpair()
            with theirs:
                forked = helper.connection.call(ForkHelper.fork, self._server)
                socket.send_fds(helper.channel.socket, [b"\0"], [theirs.fileno()])
            pid = helper.connection.wait(forked)

        def reap() -> int | None:
            with self._lock:
                return helper.connection.wait(helper.connection.call(ForkHelper.reap, pid))

        return ForkedProcess(pid, ours, reap)

    def close(self) -> None:
        """The children that still run end too."""
        for helper in self._helpers:
            helper.close()

    def _start_helper(self) -> ChildProcess:
        helper = ChildProcess("moonlet.ipc.fork_server:ForkHelper")
        helper.connection.notify(ForkHelper.preload, self._modules)
        return helper


class ForkedProcess:
    """It is used as a `ChildProcess` is."""

    def __init__(self, pid: int, ours: socket.socket, reap: Callable[[], int | None]) -> None:
        self.pid = pid
        self.channel = SocketChannel(ours)
        self.connection = Connection(self.channel)
        self._handle = psutil.Process(pid)  # unlike a bare id, it never signals a later process with the same number
        self._reap = reap
        self._lock = threading.Lock()
        self._exit: str | None = None

    def describe_exit(self) -> str:
        """Waits for the child to end, and returns how it did, as "Killed" or "status 1"."""
        while (description := self._poll()) is None:
            time.sleep(_POLL_SECONDS)
        return description

    def close(self, grace_seconds: float = 0) -> None:
        """Gives the child some time to end by itself, and then kills it. Its memory is free when this returns."""
        deadline = time.monotonic() + grace_seconds
        while self._poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handle.kill()
        self.describe_exit()
        self.channel.close()

    def _poll(self) -> str | None:
        with self._lock:
            if self._exit is None:
                self._exit = self._ask_for_exit()
            return self._exit

    def _ask_for_exit(self) -> str | None:
        try:
            status = self._reap()
        except (OSError, MoonletError):  # the helper has died, and only it could have learned the status
            return None if self._is_alive() else "for an unknown reason"
        if status is None:
            return None
        return str(signal.strsignal(-status)) if status < 0 else f"status {status}"

    def _is_alive(self) -> bool:
        try:
            return self._handle.is_running() and self._handle.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class ForkHelper:
    """The process that is forked."""

    def __init__(self, connection: Connection) -> None:
        assert isinstance(connection.channel, SocketChannel)
        self._socket = connection.channel.socket

    @remote
    def preload(self, modules: list[str]) -> None:
        gc.disable()
        for name in modules:
            pkgutil.resolve_name(name)
        gc.freeze()  # a child's collections would otherwise write to every shared page, and so copy it
        gc.enable()

    @remote
    def fork(self, server: str) -> int:
        """The child's socket follows this call, attached to one byte."""
        _, [descriptor], _, _ = socket.recv_fds(self._socket, 1, 1)
        # Python warns of any other thread. Ours only waits in a read for the parent's end, and so holds no lock.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            self._run_child(server, descriptor)
        os.close(descriptor)
        return pid

    @remote
    def reap(self, pid: int) -> int | None:
        """Returns the exit status of a child that has ended, which can be asked only once."""
        ended, status = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    def _run_child(self, server: str, descriptor: int) -> NoReturn:
        """The child shares this process's standard input, so it too ends with the `ForkServer`'s process."""
        try:
            self._socket.close()
            serve_parent(server, str(descriptor))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
