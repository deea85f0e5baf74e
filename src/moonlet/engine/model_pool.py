"""Decides which of a server's models are in memory. All of it runs on one event loop.

A request takes a lease on its model, and a model with a lease is busy. To make room, the least recently used idle
models are unloaded. If those do not suffice, busy ones are drained: their requests run to the end, and later ones wait
behind the request that needs the room. Otherwise steady traffic would keep that request waiting for ever.
"""

import asyncio
import contextvars
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from moonlet.common.errors import EngineError
from moonlet.loading.sharing import Footprint

log = logging.getLogger(__name__)


@dataclass
class Residency:
    """How long a model stays loaded once it is idle. A server with a single model never unloads it."""

    pinned: bool = False  # it has changed since it was loaded, so loading it again would lose that
    keep_alive: float | None = None  # in seconds. With None it stays until another model needs its memory


class NoRoomForModel(EngineError):
    """The memory that a model needs is held by models that are never unloaded."""


class PooledModel(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.footprint: Footprint = Counter()  # it is set before the first lease is asked for
        self.residency = Residency()
        self.retired = False  # it has been removed or replaced, and is unloaded as soon as it is idle

        # The pool writes these.
        self.state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
        self.leases: set[Lease] = set()
        self.waiting = 0
        self.last_used = 0.0  # by `time.monotonic`

    @abstractmethod
    async def load(self) -> None: ...

    @abstractmethod
    async def unload(self) -> None:
        """Returns once the memory is free."""

    @property
    @abstractmethod
    def fault(self) -> EngineError | None:
        """Why the loaded model can answer no more requests, once that is so."""


@dataclass(eq=False)
class SessionClaim:
    """A session may last for hours, so its model is not drained. It is ended instead, but only while it is idle."""

    is_idle: Callable[[], bool] = lambda: False
    revoked: asyncio.Event = field(default_factory=asyncio.Event)  # once this is set, the session must end

    @property
    def gives_way(self) -> bool:
        return self.revoked.is_set() or self.is_idle()


@dataclass(eq=False)
class Lease:
    model: PooledModel
    session: SessionClaim | None
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)


class ModelPool:
    def __init__(self, capacity: Footprint) -> None:
        self.capacity = capacity
        self.resident: list[PooledModel] = []  # the models that hold memory
        self._queue: list[Lease] = []  # those that have not been granted, the oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed: EngineError | None = None

    async def lease(
        self, model: PooledModel, session: SessionClaim | None = None, on_wait: Callable[[], None] | None = None
    ) -> Lease:
        """Waits until the model is loaded, or raises what loading raised. The caller must `release` the lease.

        `on_wait` is called first if there is a wait.
        """
        if self._closed:
            raise self._closed
        lease = Lease(model, session)
        self._queue.append(lease)
        model.waiting += 1
        self.advance()
        if on_wait and not lease.granted.done():
            on_wait()
        try:
            await lease.granted
        except asyncio.CancelledError:
            self.release(lease)
            raise
        return lease

    def release(self, lease: Lease) -> None:
        if lease in self._queue:
            self._dequeue(lease)
        lease.model.leases.discard(lease)
        lease.model.last_used = time.monotonic()
        self.advance()

    def has_room_for(self, model: PooledModel, without: Sequence[PooledModel] = ()) -> bool:
        others = [other for other in self.resident if other not in without]
        needed = sum((other.footprint for other in others), model.footprint)
        return needed <= self.capacity

    def advance(self) -> None:
        """Does whatever can be done now. Call it often, since a crash or the end of a keep-alive is no event here."""
        for model in self.resident:
            if model.state == "loaded" and model.fault:
                log.warning(f"{model.name} has stopped, and its next request will load it again. {model.fault}")
                self._unload(model)

        # Only the oldest request that lacks room gets any, or small models could pass a large one without end.
        draining: list[PooledModel] = []
        for lease in list(self._queue):
            model = lease.model
            if model.state == "loaded" and model not in draining:
                self._grant(lease)
            elif model.state == "unloaded" and not draining and lease in self._queue:
                draining = self._make_room_and_load(model)

        for model in self.resident:
            if model.state == "loaded" and _has_expired(model):
                self._unload(model)

    def refuse_all(self, reason: EngineError) -> None:
        """Fails the requests that wait, and all later ones."""
        self._closed = reason
        self._fail(list(self._queue), reason)

    def _make_room_and_load(self, model: PooledModel) -> list[PooledModel]:
        """Returns the models that must go before this one can be loaded. None do if its loading has begun."""
        if self.has_room_for(model):
            model.state = "loading"
            self.resident.append(model)
            self._start(self._load(model))
            return []

        unpinned = [other for other in self.resident if other.retired or not other.residency.pinned]
        if not self.has_room_for(model, without=unpinned):
            pinned = ", ".join(other.name for other in self.resident if other not in unpinned)
            reason = f"There is no room for {model.name}: unloading {pinned} would lose what the operator has changed."
            self._fail(self._waiting_for(model), NoRoomForModel(reason))
            return []

        movable = [other for other in unpinned if all(session.gives_way for session in _sessions(other))]
        victims = self._victims(model, sorted(movable, key=_eviction_order))
        # An idle model is of use until the busy ones have ended too, and by then another choice may be better.
        if not any(map(_is_busy, victims)):
            sessions = [session for victim in victims for session in _sessions(victim)]
            for session in sessions:
                session.revoked.set()
            for victim in victims:
                if victim.state == "loaded" and not sessions:
                    self._unload(victim)
        return victims

    def _victims(self, model: PooledModel, candidates: Sequence[PooledModel]) -> list[PooledModel]:
        """Returns the earliest candidates that make enough room, or none if all of them together would not."""
        if not self.has_room_for(model, without=candidates):
            return []
        victims = list(candidates)
        for candidate in reversed(candidates):
            fewer = [victim for victim in victims if victim is not candidate]
            if self.has_room_for(model, without=fewer):
                victims = fewer
        return victims

    async def _load(self, model: PooledModel) -> None:
        try:
            await model.load()
        except Exception as error:
            self._forget(model)
            self._fail(self._waiting_for(model), error)
        else:
            model.state = "loaded"
            model.last_used = time.monotonic()
            # All that wait for it go now, also those behind a request for another model. They share the load's cost.
            for lease in self._waiting_for(model):
                self._grant(lease)
        self.advance()

    def _unload(self, model: PooledModel) -> None:
        async def unload() -> None:
            try:
                await model.unload()
            finally:
                self._forget(model)
                self.advance()

        model.state = "unloading"
        model.leases.clear()  # only a model that has crashed has any
        self._start(unload())

    def _forget(self, model: PooledModel) -> None:
        model.state = "unloaded"
        model.residency = Residency()
        self.resident.remove(model)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        # The task has an empty context, or it would charge the request that happened to cause it, and end with it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _waiting_for(self, model: PooledModel) -> list[Lease]:
        return [lease for lease in self._queue if lease.model is model]

    def _grant(self, lease: Lease) -> None:
        self._dequeue(lease)
        if not lease.granted.cancelled():
            lease.model.leases.add(lease)
            lease.model.last_used = time.monotonic()
            lease.granted.set_result(None)

    def _fail(self, leases: Iterable[Lease], error: Exception) -> None:
        for lease in leases:
            self._dequeue(lease)
            if not lease.granted.cancelled():
                lease.granted.set_exception(error)

    def _dequeue(self, lease: Lease) -> None:
        self._queue.remove(lease)
        lease.model.waiting -= 1


def _sessions(model: PooledModel) -> list[SessionClaim]:
    return [lease.session for lease in model.leases if lease.session]


def _is_busy(model: PooledModel) -> bool:
    return model.state == "loading" or any(not lease.session for lease in model.leases)


def _eviction_order(model: PooledModel) -> tuple[bool, bool, bool, bool, float]:
    """First come the models that are going anyway, then the idle, the busy, and last those with sessions.

    Among equals, the least recently used is first.
    """
    return model.state != "unloading", bool(_sessions(model)), _is_busy(model), not model.retired, model.last_used


def _has_expired(model: PooledModel) -> bool:
    if model.leases or model.waiting:
        return False
    if model.retired:
        return True
    keep_alive = model.residency.keep_alive
    return keep_alive is not None and not model.residency.pinned and time.monotonic() >= model.last_used + keep_alive
