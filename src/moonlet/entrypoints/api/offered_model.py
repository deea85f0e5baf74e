"""One of a server's several models: its names and settings, and its `Service` while it is loaded."""

import asyncio
import gc
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from moonlet.common.errors import EngineError
from moonlet.common.heap import trim_heap
from moonlet.engine.adapters import AdapterOrigin
from moonlet.engine.control import ControlState
from moonlet.engine.engine import Engine
from moonlet.engine.model_pool import PooledModel
from moonlet.entrypoints.api.description import ModelDescription
from moonlet.entrypoints.api.options import ModelEntry
from moonlet.entrypoints.api.service import Service, main_task
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.transport import Json
from moonlet.ipc.fork_server import ForkServer
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.sharing import Footprint, MemoryShare, plan_share

log = logging.getLogger("moonlet.models")


class _OperatorChanges(NamedTuple):
    """A model that the operator has changed leaves memory only by a crash. Its next load gets the changes again."""

    control: ControlState
    adapters: Mapping[str, AdapterOrigin]


class OfferedModel(PooledModel):
    def __init__(self, entry: ModelEntry, shared: SharedState, fork_server: ForkServer | None) -> None:
        super().__init__(entry.names[0])
        self.entry = entry
        self.description = ModelDescription(entry.settings)
        self.extra_cache: Footprint = Counter()  # what its KV cache may have beyond one context
        self.service: Service | None = None
        self.loads = 0
        self._shared = shared
        self._fork_server = fork_server
        self._share: MemoryShare | None = None
        self._planned_for: tuple[str, Footprint] | None = None
        self._planning = asyncio.Lock()
        self._changes: _OperatorChanges | None = None

    @property
    def offered_names(self) -> Sequence[str]:
        return self.service.offered_names if self.service else [*self.entry.names, *self._adapter_paths]

    @property
    def control_state(self) -> ControlState:
        """For a model that is not loaded, it is the state that a load would bring."""
        if self.service:
            return self.service.engine.control.state
        return self._changes.control if self._changes else ControlState()

    @property
    def context_length(self) -> int | None:
        """It is None until the model has been planned."""
        return self._share.plan.context_length if self._share else None

    async def plan(self, capacity: Footprint) -> MemoryShare:
        """Set the footprint. It is kept until the model's files change, and never changes while memory is held."""
        async with self._planning:
            if self.state == "unloaded":
                summary = await self.description.summary()
                if self._planned_for != (summary.version, self.extra_cache):
                    share = await asyncio.to_thread(self._plan, capacity)
                    if self.state == "unloaded":
                        self._share = share
                        self.footprint = share.footprint
                        self._planned_for = summary.version, self.extra_cache
            assert self._share
            return self._share

    async def load(self) -> None:
        assert self._share
        started = time.monotonic()
        engine = await asyncio.to_thread(Engine, self._share.settings, fork_server=self._fork_server)
        try:
            if self._changes:
                await asyncio.to_thread(_restore, engine, self._changes)
            service = Service(engine, self._shared.options, self._shared, self.entry.names)
        except Exception:  # The pool counts the memory as free once this returns.
            await asyncio.to_thread(_free, engine.close)
            raise
        self._changes = None
        self.residency.pinned = engine.has_changed
        service.residency = self.residency
        service.metrics.queue = self
        self.service = service
        self.loads += 1
        log.info(f"Loaded {self.name} in {time.monotonic() - started:.2f} s.")

    async def unload(self) -> None:
        assert self.service
        if self.service.metrics.engine is self.service.engine:  # or else its replacement has taken the name
            self.service.metrics.engine = None
        self._changes = _changes_of(self.service.engine)
        close = self.service.engine.close
        self.service = None
        await asyncio.to_thread(_free, close)
        log.info(f"Unloaded {self.name}.")

    @property
    def fault(self) -> EngineError | None:
        return self.service.engine.stopped if self.service else None

    async def card(self, name: str) -> Json:
        """Return the entry of /v1/models. What would take long to find out is null until something has needed it."""
        if self.service:
            return self.service.card(name)
        summary = await self.description.summary()
        abilities = self.description.known_abilities
        adapter_path = self._adapter_paths.get(name)
        return {
            "id": name,
            "object": "model",
            "created": int(summary.modified),
            "owned_by": "moonlet",
            "root": adapter_path or self.entry.settings.model.model,
            "parent": self.name if adapter_path else None,
            "status": "loading" if self.state == "loading" else "unloaded",
            "task": main_task(summary.tasks),
            "max_model_len": self.context_length,
            "capabilities": abilities.capabilities if abilities else None,
        }

    @property
    def _adapter_paths(self) -> Mapping[str, str]:
        if self._changes:
            return {name: origin.path for name, origin in self._changes.adapters.items()}
        return self.entry.settings.lora.modules

    def _plan(self, capacity: Footprint) -> MemoryShare:
        settings = self.description.settings
        if settings.parallel.data_parallel_size == 1:  # data-parallel engines have processes anyway
            settings = settings.with_flags(engine_process=True)
        return plan_share(ModelSpec.of(settings, update=False), capacity, self.extra_cache, self.entry.max_length)


def _changes_of(engine: Engine) -> _OperatorChanges | None:
    return _OperatorChanges(engine.control.state, engine.adapters.origins) if engine.has_changed else None


def _restore(engine: Engine, changes: _OperatorChanges) -> None:
    """The weights come first, because an adapter may have been made for them."""
    engine.control.restore(changes.control)
    if engine.control.lost_weights:
        log.warning(engine.control.lost_weights)
    engine.adapters.restore(changes.adapters)


def _free(close_engine: Callable[[], object]) -> None:
    """The tokenizer and the cache of media are in this process, and in reference cycles."""
    close_engine()
    gc.collect()
    trim_heap()
