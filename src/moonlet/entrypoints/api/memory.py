"""The byte semaphore for what requests hold around the model: bodies, waiting prompts and responses.

Each request has an account. Handlers reach it through the functions at the end of this file, and pass it to the code
that prepares a prompt. They take bytes before they allocate them, and may have to wait for room.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from moonlet.common.errors import RequestError
from moonlet.common.heap import trim_heap
from moonlet.inputs.account import UNLIMITED, Account

ALLOWANCE = 2**20  # This much of each request is not counted, so that a small one never waits.
_TRIM_BYTES = 32 * 2**20
_TRIM_SECONDS = 1


@dataclass(eq=False)
class _Waiter:
    account: "BudgetAccount"
    size: int
    woken: threading.Event = field(default_factory=threading.Event)


class MemoryBudget:
    """A third of the bytes are shared, and the rest is a reserve for one request at a time.

    Requests grow while they hold memory, so with a plain semaphore they could all wait for each other. Here the request
    in the reserve has all that it may ever take, so it finishes, and the reserve passes on. In the shared part a
    request must leave as much free as it holds, which keeps room for smaller ones.

    Of the requests that wait, those of the tenant whose last turn is longest ago go first, and then the oldest.

    A request that waits for its model to be loaded may be waiting for another model's requests to end, and those may
    need the reserve. So it moves to the shared part, even if that overdraws it. Until the overdraft has ended, the
    reserve goes only to requests that have their model, so the budget is exceeded by one body at most.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._shared_capacity = capacity // 3
        self.largest = capacity - self._shared_capacity
        self._lock = threading.Lock()
        self._clock = itertools.count()  # orders both arrivals and turns
        self._shared_used = 0
        self._reserve_holder: BudgetAccount | None = None
        self._waiters: list[_Waiter] = []
        self._last_turns: dict[str, int] = {}
        self._untrimmed = 0  # bytes that were given back, but perhaps not to the system

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def open_account(self, tenant: str, has_model: bool = True) -> "BudgetAccount":
        return BudgetAccount(self, tenant, next(self._clock), has_model)

    @contextmanager
    def request(self, tenant: str = "", has_model: bool = True) -> Iterator["BudgetAccount"]:
        """Opens an account, which the block's tasks and `asyncio.to_thread` inherit."""
        account = self.open_account(tenant, has_model)
        token = _current.set(account)
        try:
            yield account
        finally:
            _current.reset(token)
            account.closed = True
            self.release(account)

    def hold(self, account: "BudgetAccount", size: int) -> bool:
        """Like `resize`, for what a connection keeps without end. It never waits, and stays out of the reserve."""
        with self._lock:
            return self._try_resize(account, size, may_reserve=False)

    def resize(self, account: "BudgetAccount", size: int, wait: bool = True) -> bool:
        """Makes `size` all that the account holds. Returns False if that needs a wait, and `wait` is off."""
        self._check_size(size)
        with self._lock:
            account.stop_if_abandoned()
            if self._try_resize(account, size):
                return True
            if not wait:
                return False
            waiter = _Waiter(account, size)
            self._waiters.append(waiter)
        waiter.woken.wait()
        account.stop_if_abandoned()
        return True

    def release(self, account: "BudgetAccount") -> None:
        """Frees a closed account. A thread that still works for it keeps the memory until it leaves its `scratch`."""
        with self._lock:
            if account.held <= ALLOWANCE and not self._waiters:
                return
            if not account.open_scratches:
                self._place(account, 0)
            self._wake_waiters()

    def leave_reserve(self, account: "BudgetAccount") -> None:
        with self._lock:
            if self._reserve_holder is account:
                self._reserve_holder = None
                account.shared = account.held - ALLOWANCE
                self._shared_used += account.shared
                self._wake_waiters()

    def _check_size(self, size: int) -> None:
        if size > self.largest:
            limit = f"the limit of {self.largest:,} bytes (two thirds of --request-memory-bytes)"
            raise RequestError(f"the request needs more memory than {limit}")

    def _try_resize(self, account: "BudgetAccount", size: int, may_reserve: bool = True) -> bool:
        shrinks = size < account.held
        placed = self._place(account, size, may_reserve)
        if placed and shrinks:
            self._wake_waiters()
        return placed

    def _place(self, account: "BudgetAccount", size: int, may_reserve: bool = True) -> bool:
        """Puts the account's bytes in the shared part if they fit there, or else in the reserve if that is free."""
        used_by_others = self._shared_used - account.shared
        shared = max(0, size - ALLOWANCE)
        if self._shared_used > self._shared_capacity and not account.has_model:
            may_reserve = False
        if shared <= account.shared or used_by_others + 2 * shared <= self._shared_capacity:
            if self._reserve_holder is account:
                self._reserve_holder = None
        elif may_reserve and self._reserve_holder in (None, account):
            self._reserve_holder = account
            self._last_turns[account.tenant] = next(self._clock)
            shared = 0
        else:
            return False
        self._note_freed(account.held - max(size, ALLOWANCE))
        self._shared_used = used_by_others + shared
        account.shared = shared
        account.held = size
        return True

    def _wake_waiters(self) -> None:
        if self._reserve_holder:  # It may fit in the shared part by now.
            self._place(self._reserve_holder, self._reserve_holder.held)
        self._waiters.sort(key=lambda each: (self._last_turns.get(each.account.tenant, -1), each.account.arrival))
        for waiter in self._waiters:
            if waiter.account.closed:
                waiter.woken.set()
            elif self._place(waiter.account, waiter.size):
                self._last_turns[waiter.account.tenant] = next(self._clock)
                waiter.woken.set()
        self._waiters = [waiter for waiter in self._waiters if not waiter.woken.is_set()]

    def _note_freed(self, size: int) -> None:
        """Returns freed memory to the system a little later, once there is enough of it to be worth the time."""
        if self._untrimmed < _TRIM_BYTES <= self._untrimmed + size:
            timer = threading.Timer(_TRIM_SECONDS, self._trim)
            timer.daemon = True
            timer.start()
        self._untrimmed += max(0, size)

    def _trim(self) -> None:
        with self._lock:
            self._untrimmed = 0
        trim_heap()


class BudgetAccount(Account):
    def __init__(self, budget: MemoryBudget, tenant: str, arrival: int, has_model: bool) -> None:
        self._budget = budget
        self.tenant = tenant
        self.arrival = arrival
        self.has_model = has_model
        self.held = 0
        self.shared = 0  # how much of `held` counts in the budget's shared part
        self.open_scratches = 0

    @property
    def room(self) -> int:
        return self._budget.largest - self.held

    def take(self, size: int) -> None:
        self._budget.resize(self, self.held + size)

    def try_take(self, size: int) -> bool:
        return self._budget.resize(self, self.held + size, wait=False)

    def leave_reserve(self) -> None:
        self._budget.leave_reserve(self)

    @contextmanager
    def scratch(self, size: int = 0) -> Iterator[Callable[[int], None]]:
        kept: list[int] = []
        held_before = self.held
        self.open_scratches += 1
        try:
            self.take(size)
            yield kept.append
            self._budget.resize(self, held_before + sum(kept))
        finally:
            self.open_scratches -= 1
            if self.closed:
                self._budget.release(self)


_current: ContextVar[Account] = ContextVar("account", default=UNLIMITED)


def current_account() -> Account:
    return _current.get()


def take(size: int) -> None:
    current_account().take(size)


async def take_async(size: int) -> None:
    if not current_account().try_take(size):
        await asyncio.to_thread(take, size)


def give_back(size: int) -> None:
    take(-size)


def scratch(size: int = 0) -> AbstractContextManager[Callable[[int], None]]:
    return current_account().scratch(size)


def note_wait_for_model() -> None:
    account = current_account()
    if isinstance(account, BudgetAccount):
        account.leave_reserve()


def note_model_ready() -> None:
    account = current_account()
    if isinstance(account, BudgetAccount):
        account.has_model = True


def stop_if_abandoned() -> None:
    current_account().stop_if_abandoned()


def is_small() -> bool:
    account = current_account()
    return not isinstance(account, BudgetAccount) or account.held <= ALLOWANCE
