"""What the preparation of a prompt knows of the request that it works for."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Abandoned(BaseException):
    """Nobody waits for this work any more. As with a cancellation, handlers of `Exception` let it pass."""


class Account:
    """Counts the memory that one request holds, and tells whether its client has left.

    This class sets no limit, as the Python API wants. The server's subclass draws on its memory budget.
    """

    tenant = ""
    closed = False  # the request has ended

    @property
    def room(self) -> float:
        """How many more bytes the request may take."""
        return math.inf

    def take(self, size: int) -> None:
        """Takes `size` bytes until the request ends, or the enclosing `scratch`. It may wait, so hold no lock."""
        self.stop_if_abandoned()

    def try_take(self, size: int) -> bool:
        """Like `take`, but returns False where that would wait."""
        self.take(size)
        return True

    @contextmanager
    def scratch(self, size: int = 0) -> Iterator[Callable[[int], None]]:
        """Takes `size` bytes, and at the end gives back all that the block has taken.

        The block gets a function, with which it names the bytes that its result keeps.
        """
        self.take(size)
        yield lambda kept: None

    def stop_if_abandoned(self) -> None:
        if self.closed:
            raise Abandoned


UNLIMITED = Account()
