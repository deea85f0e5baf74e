"""Passes open sockets between the coordinator and an API process, and makes the API process's calls over such ones."""

import socket
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.rpc import Arguments, Connection, Result

# One byte goes with each socket, and says what that is for.
FOR_HTTP = b"h"
FOR_CORE = b"c"
FOR_CALLS = b"s"
FOR_SOCKETS = b"f"

_MAX_IDLE_CONNECTIONS = 8


def send_socket(carrier: socket.socket, sent: socket.socket, purpose: bytes, wait: bool = True) -> None:
    """Without `wait`, raises a `BlockingIOError` if the other side has too many sockets still to take."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [sent.fileno()])
    carrier.sendmsg([purpose], [rights], 0 if wait else socket.MSG_DONTWAIT)  # `socket.send_fds` drops its flags


def receive_socket(carrier: socket.socket) -> tuple[socket.socket, bytes]:
    """Returns a socket with its purpose. Raises an `OSError` once the other side is gone."""
    while True:
        purpose, descriptors, _, _ = socket.recv_fds(carrier, 1, 1)
        if not purpose:
            raise ConnectionError("it was closed")
        if descriptors:  # The system closes the socket instead if this process has too many open files.
            return socket.socket(fileno=descriptors[0]), purpose


def open_channel(carrier: socket.socket, purpose: bytes) -> SocketChannel:
    """Returns a new channel to the process at the carrier's other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        send_socket(carrier, theirs, purpose)
    return SocketChannel(ours)


class CoordinatorCalls:
    """Any thread may call, and waits for the reply.

    Calls that overlap each have a connection, and so a thread in the coordinator. A call that waits for memory or for
    new weights thus holds up no other, and the event loop can afford the quick ones.
    """

    def __init__(self, carrier: socket.socket) -> None:
        self._carrier = carrier
        self._idle = deque[SocketChannel]()

    def call(self, method: Callable[[Any, *Arguments], Result], *arguments: *Arguments) -> Result:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = open_channel(self._carrier, FOR_CALLS)
        connection = Connection(channel)
        reply = connection.call(method, *arguments)
        try:
            return connection.wait(reply)
        finally:
            is_usable = reply.done() and not isinstance(reply.exception(), OSError)
            if is_usable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(channel)
            else:
                channel.close()
