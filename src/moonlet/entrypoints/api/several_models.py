"""A server's models when there are several, or when they may come and go. `ModelPool` decides which are in memory."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moonlet.common.errors import EngineError, LoadError, RequestError
from moonlet.config.engine import EngineConfig
from moonlet.engine.control import ControlState
from moonlet.engine.model_pool import ModelPool, NoRoomForModel
from moonlet.entrypoints.api.description import ModelDescription
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import note_model_ready, note_wait_for_model
from moonlet.entrypoints.api.offered_model import OfferedModel
from moonlet.entrypoints.api.options import ModelEntry
from moonlet.entrypoints.api.served_models import ResidentModel, ServedModels, current_holder
from moonlet.entrypoints.api.service import Service, unknown_model
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.transport import Json
from moonlet.ipc.fork_server import ForkServer
from moonlet.loading.sharing import Footprint
from moonlet.weights.catalog import name_on_disk, names_on_disk

log = logging.getLogger("moonlet.models")

# It takes a model's flags as a JSON object, and adds those of the server that the object does not have.
ReadEntry = Callable[[Json], ModelEntry]

_TICK_SECONDS = 0.1
_CACHE_SHARE = 8  # a model that was not named at the start may use an eighth of the memory for more KV cache


class SeveralModels(ServedModels, Collector):
    def __init__(
        self, shared: SharedState, capacity: Footprint, fork_server: ForkServer | None, read_entry: ReadEntry
    ) -> None:
        self.shared = shared
        self.pool = ModelPool(capacity)
        self.read_entry = read_entry
        self._disk_settings = read_entry({"model": ""}).settings  # what every model that is found on disk gets
        self._download_dir = self._disk_settings.model.download_dir
        self._background: set[asyncio.Task[None]] = set()
        self._fork_server = fork_server
        self.named: list[OfferedModel] = []  # by the operator. The first is the default
        self._found: dict[str, OfferedModel] = {}  # on disk
        self._withdrawn: set[str] = set()  # those on disk that the operator has removed
        self._unusable: dict[str, object] = {}  # those on disk that cannot be opened, each with its files' version
        self.offers_disk = False
        self._changing = asyncio.Lock()
        shared.metrics.registry.register(self)

    async def start(self, entries: Sequence[ModelEntry]) -> None:
        """Plan the named models, and load those that fit together. Without any, every model on disk is offered."""
        self.offers_disk = not entries
        self.named = [OfferedModel(entry, self.shared, self._fork_server) for entry in entries]
        capacity = self.pool.capacity
        shares = [await model.plan(capacity) for model in self.named]

        # If they all fit, their KV caches share what is left. If not, small caches let more of them be loaded.
        needed: Footprint = sum((share.footprint for share in shares), Counter())
        if needed <= capacity:
            sharers = Counter(share.cache_memory for share in shares if share.plan.cache_bytes)
            spare = capacity - needed
            for model in self.named:
                model.extra_cache = Counter({memory: spare[memory] // count for memory, count in sharers.items()})
                await model.plan(capacity)

        for model in self.named:
            if self.pool.has_room_for(model):
                self.pool.release(await self.pool.lease(model))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async def tick() -> None:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                self.pool.advance()

        ticking = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticking.cancel()

    async def _listed_name(self, name: str) -> str:
        model = await self._find(name)
        return name if name in model.offered_names else model.name

    async def _acquire(self, name: str | None) -> Service:
        model = await self._find(name)
        holder = current_holder()
        with _load_errors(model):
            await model.plan(self.pool.capacity)
            lease = await self.pool.lease(model, holder.session, note_wait_for_model)
        note_model_ready()
        holder.releases.callback(self.pool.release, lease)
        if model.service is None:
            raise EngineError(f"{model.name} has crashed; the log has the cause.")
        if not model.retired:  # a model that was replaced may have been loaded once more, and have taken the name
            model.service.metrics.engine = model.service.engine
        return model.service

    async def cards(self) -> list[Json]:
        return [await model.card(name) for model in await self._usable_models() for name in model.offered_names]

    async def card(self, name: str) -> Json:
        model = await self._find(name)
        name = name if name in model.offered_names else model.name
        if not model.service:
            with _load_errors(model):
                await model.plan(self.pool.capacity)
                await model.description.abilities()
        return await model.card(name)

    async def offers(self, name: str) -> bool:
        return await self._look_up(name) is not None

    async def descriptions(self) -> dict[str, ModelDescription]:
        return {name: model.description for model in await self._usable_models() for name in model.offered_names}

    async def description(self, name: str | None) -> ModelDescription:
        return (await self._find(name)).description

    async def control_state(self, name: str | None) -> ControlState:
        return (await self._find(name)).control_state

    def unloaded_settings(self) -> list[EngineConfig]:
        settings = [model.entry.settings for model in self._all_models() if model.state != "loaded"]
        return [*settings, self._disk_settings] if self.offers_disk else settings

    def loaded_models(self) -> list[ResidentModel]:
        loaded = []
        for model in self.pool.resident:
            assert isinstance(model, OfferedModel)
            if model.state == "loaded" and model.service:
                idle_seconds = 0 if model.leases else time.monotonic() - model.last_used
                loaded.append(ResidentModel(model.service, model.description, model.footprint, idle_seconds))
        return loaded

    async def unload_when_idle(self, name: str | None) -> None:
        model = await self._find(name)
        if model.residency.pinned:
            raise RequestError("the operator has changed this model, and unloading it would lose that", "keep_alive")
        if model.state in ("loading", "loaded"):
            model.residency.keep_alive = 0
            self.pool.advance()

    async def abort(self, reason: str) -> None:
        self.pool.refuse_all(EngineError(reason))
        await super().abort(reason)

    def close(self) -> None:
        super().close()
        if self._fork_server:
            self._fork_server.close()  # this also ends an engine that is still loading

    async def add(self, entry: ModelEntry, load: bool = True) -> Json:
        """Offer a model, in the place of any that has one of its names. That one serves until this one has loaded."""
        model = self._new_model(entry)
        async with self._changing:
            self._check_adapter_names(entry)
            await model.plan(self.pool.capacity)
            try:
                lease = await self.pool.lease(model) if load else None
            except asyncio.CancelledError:  # The operator has left, and a load that has begun would stay for nobody.
                model.retired = True
                raise
            replaced = [other for other in self._all_models() if set(other.entry.names) & set(entry.names)]
            places = [place for place, other in enumerate(self.named) if other in replaced]
            self.named.insert(min(places, default=len(self.named)), model)
            for other in replaced:
                self._retire(other)
            if lease:
                self.pool.release(lease)
        return await model.card(model.name)

    async def remove(self, name: str) -> OfferedModel:
        """Stop offering a model. The requests that have reached it, or wait for it, are still answered."""
        async with self._changing:
            model = await self._find(name)
            if name in model.offered_names and name not in model.entry.names:
                raise RequestError("names an adapter, and this route removes whole models", "model")
            self._retire(model)
            self._withdrawn.update(model.entry.names)
        return model

    def forget_removal(self, model: OfferedModel) -> None:
        """Offer a removed model again if it is found on disk. This is for one whose files have been deleted."""
        self._withdrawn.difference_update(model.entry.names)

    async def offer_download(self, name: str) -> None:
        """Make sure that requests can ask for a model that has just been downloaded under this name."""
        self._withdrawn.discard(await asyncio.to_thread(name_on_disk, name, self._download_dir) or name)
        if not self.offers_disk and not any(name in model.offered_names for model in self.named):
            await self.add(self.read_entry({"model": name}), load=False)

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start work that goes on if the client of the current request leaves."""
        task = asyncio.create_task(work, context=Context())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def names_using(self, root: str) -> list[str]:
        """Return the first name of each model that is loaded from these files."""
        return [model.name for model in self._all_models() if model.entry.settings.model.model == root]

    def collect(self) -> Iterator[Metric]:
        """prometheus_client calls this on each scrape."""
        loaded = GaugeMetricFamily("moonlet:model_loaded", "Whether the model is in memory.", labels=["model_name"])
        loads = CounterMetricFamily("moonlet:model_loads", "Times that it has been loaded.", labels=["model_name"])
        planned = GaugeMetricFamily(
            "moonlet:model_memory_bytes", "The memory that is set aside for it.", labels=["model_name", "memory"]
        )
        for model in self._all_models():
            loaded.add_metric([model.name], model.state == "loaded")
            loads.add_metric([model.name], model.loads)
            for memory, size in model.footprint.items():
                planned.add_metric([model.name, memory], 0 if model.state == "unloaded" else size)
        waiting = GaugeMetricFamily(
            "moonlet:requests_waiting_for_memory", "Requests beyond --request-memory-bytes.", self.shared.budget.waiting
        )
        return iter([loaded, loads, planned, waiting])

    def _all_models(self) -> list[OfferedModel]:
        return [*self.named, *self._found.values()]

    def _new_model(self, entry: ModelEntry) -> OfferedModel:
        model = OfferedModel(entry, self.shared, self._fork_server)
        model.extra_cache = Counter({memory: size // _CACHE_SHARE for memory, size in self.pool.capacity.items()})
        return model

    def _check_adapter_names(self, entry: ModelEntry) -> None:
        """A model replaces those that have one of its own names. It may share no name with those that stay."""
        for other in self._all_models():
            shared_names = set(other.offered_names) & set(entry.offered_names)
            if shared_names and not set(other.entry.names) & set(entry.names):
                raise LoadError(f"{other.name} or one of its adapters already has the name {min(shared_names)}.")

    def _retire(self, model: OfferedModel) -> None:
        if model in self.named:
            self.named.remove(model)
        else:
            del self._found[model.name]
        model.retired = True
        self.pool.advance()

    async def _find(self, name: str | None) -> OfferedModel:
        if not name and not self.named:
            raise RequestError("is required, since this server has no default; /v1/models lists its models", "model")
        if not name:
            return self.named[0]
        if model := await self._look_up(name):
            return model
        offered = [each for model in await self._usable_models() for each in model.offered_names]
        raise unknown_model(name, offered, " `moonlet pull` downloads a model." if self.offers_disk else "")

    async def _look_up(self, name: str) -> OfferedModel | None:
        in_memory = [model for model in self._found.values() if model.service]  # The others' files may be gone.
        for model in *self.named, *in_memory:
            if name in model.offered_names:
                return model
        listed_name = await asyncio.to_thread(name_on_disk, name, self._download_dir) if self.offers_disk else None
        return self._model_on_disk(listed_name) if listed_name else None

    def _model_on_disk(self, name: str) -> OfferedModel | None:
        for model in self._all_models():
            if name in model.entry.names:
                return model
        if name in self._withdrawn:
            return None
        self._found[name] = self._new_model(self.read_entry({"model": name}))
        return self._found[name]

    async def _usable_models(self) -> list[OfferedModel]:
        """The disk is read each time, so a model is offered as soon as any program has downloaded it."""
        usable = [model for model in list(self.named) if await self._is_usable(model)]
        on_disk = await asyncio.to_thread(names_on_disk, self._download_dir) if self.offers_disk else {}
        for name, version in on_disk.items():
            model = self._model_on_disk(name)
            # Clients ask for the list often, and finding that a GGUF file is of no use can take a second.
            if model is None or model in self.named or (self._unusable.get(name) == version and not model.service):
                continue
            if await self._is_usable(model):
                usable.append(model)
            else:
                self._unusable[name] = version
        return usable

    async def _is_usable(self, model: OfferedModel) -> bool:
        try:
            if not model.service:
                await model.description.summary()
        except Exception as error:  # Whatever is wrong with one model's files, the others must still be listed.
            log.info(f"{model.name} is not listed. {error}", exc_info=not isinstance(error, LoadError))
            return False
        return True


@contextmanager
def _load_errors(model: OfferedModel) -> Iterator[None]:
    try:
        yield
    except NoRoomForModel as error:
        raise ApiError(503, str(error)) from None
    except LoadError as error:
        raise ApiError(500, f"{model.name} cannot be loaded. {error}", "model", "model_load_failed") from None
