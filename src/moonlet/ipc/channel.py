"""Ordered messages of bytes between two processes."""

import contextlib
import socket
import threading
from typing import Protocol

MAX_MESSAGE_BYTES = 2**36
_LENGTH_BYTES = 8
_JOINED_BYTES = 2**16  # a message up to this size goes in one system call with its length


class Channel(Protocol):
    """Both methods raise an `OSError` once the other side is gone."""

    def send(self, data: bytearray) -> None: ...

    def receive(self) -> bytearray: ...


class SocketChannel:
    """Any thread may send, and one thread receives. Each message follows its length."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.max_bytes = MAX_MESSAGE_BYTES  # of a message that is received
        self._send_lock = threading.Lock()

    def send(self, data: bytearray) -> None:
        length = len(data).to_bytes(_LENGTH_BYTES, "little")
        with self._send_lock:
            if len(data) <= _JOINED_BYTES:
                self.socket.sendall(length + data)
            else:
                self.socket.sendall(length)
                self.socket.sendall(data)

    def receive(self) -> bytearray:
        length = int.from_bytes(self._read(_LENGTH_BYTES), "little")
        if length > self.max_bytes:
            raise ConnectionError("what came is not a message of moonlet's")
        return self._read(length)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # this wakes the thread that receives
        self.socket.close()

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        missing = memoryview(data)
        while missing:
            count = self.socket.recv_into(missing)
            if not count:
                raise ConnectionError("it was closed")
            missing = missing[count:]
        return data
