"""One budget for the memory that requests take around the model: bodies, media, waiting prompts and responses.

Code calls `take` before it allocates. That charges the request in whose context it runs, may wait for room, and
stops work whose request has ended. Outside a request, as in the Python API, it does nothing.
"""

import asyncio
import ctypes
import itertools
import threading
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from moonlet.common.errors import RequestError

ALLOWANCE = 2**20  # of each request is not counted, so that a small one never waits
_TRIM_BYTES, _TRIM_SECONDS = 32 * 2**20, 1


class Abandoned(BaseException):
    """Nobody waits for this work any more. As with a cancellation, handlers of `Exception` let it pass."""


class MemoryBudget:
    """A third is shared, and the rest is a reserve for one request at a time.

    Requests grow while they hold memory, so they could all wait for each other. But the one in the reserve has all
    that a request may take, and so goes on; and the reserve passes to the oldest that waits, so none starves.
    In the shared part a request must leave as much free as it holds, which keeps room for smaller ones.
    """

    def __init__(self, capacity: int) -> None:
        self._shared = capacity // 3
        self.largest = capacity - self._shared
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._used = self._untrimmed = 0  # of the shared part; and given back, but maybe not to the system
        self._reserve: Account | None = None
        self._waiting: list[tuple[int, Account, int, threading.Event]] = []  # oldest first, with the size wanted

    @contextmanager
    def request(self, tenant: str = "") -> Iterator["Account"]:
        """The context of one request, which its tasks and `asyncio.to_thread` inherit."""
        token = _current.set(account := Account(self, next(self._numbers), tenant))
        try:
            yield account
        finally:
            _current.reset(token)
            account.closed = True
            self.release(account)

    def hold(self, account: "Account", size: int) -> bool:
        """Like `resize`, for what a connection keeps without end. It never waits, and stays out of the reserve."""
        with self._lock:
            shrinks = size < account.held
            if (placed := self._place(account, size, may_reserve=False)) and shrinks:
                self._settle()
            return placed

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def resize(self, account: "Account", size: int, wait: bool = True) -> bool:
        """Make `size` all that the account holds. False if it would have to wait, and may not."""
        if size > self.largest:
            limit = f"the limit of {self.largest:,} bytes (two thirds of --request-memory-bytes)"
            raise RequestError(f"the request needs more memory than {limit}")
        with self._lock:
            if account.closed:
                raise Abandoned
            shrinks = size < account.held
            if self._place(account, size):
                if shrinks:
                    self._settle()
                return True
            if not wait:
                return False
            insort(self._waiting, (account.number, account, size, placed := threading.Event()))
        placed.wait()
        stop_if_abandoned()
        return True

    def release(self, account: "Account") -> None:
        """Of a closed account. A thread that still works for it keeps the memory until it notices."""
        with self._lock:
            if account.held > ALLOWANCE or self._waiting:
                if not account.scratches:
                    self._place(account, 0)
                self._settle()

    def _place(self, account: "Account", size: int, may_reserve: bool = True) -> bool:
        others, share = self._used - account.share, max(0, size - ALLOWANCE)
        if share <= account.share or others + 2 * share <= self._shared:
            self._reserve = None if self._reserve is account else self._reserve
        elif may_reserve and self._reserve in (None, account):
            self._reserve, share = account, 0
        else:
            return False
        self._note_freed(account.held - max(size, ALLOWANCE))
        self._used, account.share, account.held = others + share, share, size
        return True

    def _settle(self) -> None:
        if self._reserve:
            self._place(self._reserve, self._reserve.held)
        for _, account, size, placed in self._waiting:
            if account.closed or self._place(account, size):
                placed.set()
        self._waiting = [waiter for waiter in self._waiting if not waiter[3].is_set()]

    def _note_freed(self, size: int) -> None:
        if self._untrimmed < _TRIM_BYTES <= self._untrimmed + size:
            timer = threading.Timer(_TRIM_SECONDS, self._trim)
            timer.daemon = True
            timer.start()
        self._untrimmed += max(0, size)

    def _trim(self) -> None:
        """glibc keeps what a burst has freed, in a heap for each thread, until it is asked."""
        with self._lock:
            self._untrimmed = 0
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


class Account:
    def __init__(self, budget: MemoryBudget, number: int, tenant: str) -> None:
        self.tenant = tenant
        self.budget, self.number = budget, number
        self.held = self.share = 0  # in all, and of the shared part
        self.scratches = 0  # open blocks of `scratch`
        self.closed = False


_current: ContextVar[Account | None] = ContextVar("account", default=None)


def take(size: int) -> None:
    """Until the request ends, or the enclosing `scratch`. Others may need a lock to finish, so hold none."""
    if account := _current.get():
        account.budget.resize(account, account.held + size)


async def take_async(size: int) -> None:
    if (account := _current.get()) and not account.budget.resize(account, account.held + size, wait=False):
        await asyncio.to_thread(take, size)


def give_back(size: int) -> None:
    take(-size)


def is_small() -> bool:
    return (account := _current.get()) is None or account.held <= ALLOWANCE


def stop_if_abandoned() -> None:
    if (account := _current.get()) and account.closed:
        raise Abandoned


@contextmanager
def scratch(size: int = 0) -> Iterator[Callable[[int], None]]:
    """Takes `size`. All that the block took is given back at its end, but for what it tells this function to keep."""
    kept: list[int] = []
    if (account := _current.get()) is None:
        yield kept.append
        return
    account.scratches += 1
    try:
        before = account.held
        take(size)
        yield kept.append
        account.budget.resize(account, before + sum(kept))
    finally:
        account.scratches -= 1
        if account.closed:
            account.budget.release(account)
