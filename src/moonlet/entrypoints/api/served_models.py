"""How a request finds the `Service` of the model that it names."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

from moonlet.common.errors import EngineError, RequestError
from moonlet.config.engine import EngineConfig
from moonlet.engine.control import ControlState
from moonlet.engine.model_pool import SessionClaim
from moonlet.entrypoints.api.audio.names import is_openai_name
from moonlet.entrypoints.api.description import ModelDescription
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.service import Service, unknown_model
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.transport import Json
from moonlet.loading.sharing import Footprint


class ModelHolder(NamedTuple):
    """A request or a WebSocket, which keeps its model loaded while it lasts."""

    releases: ExitStack
    session: SessionClaim | None


_holder: ContextVar[ModelHolder] = ContextVar("holder")


@contextmanager
def holding_models(is_session: bool) -> Iterator[None]:
    with ExitStack() as releases:
        token = _holder.set(ModelHolder(releases, SessionClaim() if is_session else None))
        releases.callback(_holder.reset, token)
        yield


def current_holder() -> ModelHolder:
    return _holder.get()


class ResidentModel(NamedTuple):
    service: Service
    description: ModelDescription
    footprint: Footprint
    idle_seconds: float


class ServedModels(ABC):
    """The models that a server offers. Its methods are called on the event loop."""

    shared: SharedState
    default_label = ""  # the `model_name` in the metrics of a request that reaches no model
    unloads = True  # whether a model may leave memory while the server runs

    async def service(self, name: str | None) -> Service:
        """Return the named model, or without a name the default one, after loading it if need be.

        The model stays loaded until the current request's response, or its WebSocket, has ended.
        """
        name = name and await self._listed_name(name)
        service = await self._acquire(name)
        current_record().model = service.names[0]
        return service.for_name(name)

    async def audio_service(self, name: str | None) -> Service:
        """Does the same, but the name of one of OpenAI's models means the default, unless a model here has it."""
        if name and is_openai_name(name) and not await self.offers(name):
            name = None
        return await self.service(name)

    async def _listed_name(self, name: str) -> str:
        """Return the name in /v1/models for which a request's `model` stands."""
        return name

    @abstractmethod
    async def _acquire(self, name: str | None) -> Service: ...

    @abstractmethod
    async def cards(self) -> list[Json]:
        """Return the entries of /v1/models."""

    @abstractmethod
    async def card(self, name: str) -> Json:
        """Return one model's entry in full, without loading its weights."""

    @abstractmethod
    async def offers(self, name: str) -> bool: ...

    @abstractmethod
    async def descriptions(self) -> dict[str, ModelDescription]:
        """Describe the model behind each name that /v1/models lists."""

    @abstractmethod
    async def description(self, name: str | None) -> ModelDescription: ...

    @abstractmethod
    async def unload_when_idle(self, name: str | None) -> None: ...

    @abstractmethod
    def loaded_models(self) -> list[ResidentModel]: ...

    @property
    def loaded(self) -> list[Service]:
        return [model.service for model in self.loaded_models()]

    async def service_if_loaded(self, name: str | None) -> Service | None:
        """A GET must load no model, because any web page can have a browser send one, and without an Origin header."""
        description = await self.description(name)
        return next((model.service for model in self.loaded_models() if model.description is description), None)

    @abstractmethod
    async def control_state(self, name: str | None) -> ControlState:
        """Return what a trainer has made of a model, without loading it."""

    def unloaded_settings(self) -> list[EngineConfig]:
        """Return the settings of the models that could be loaded, and are not."""
        return []

    def running(self) -> AbstractAsyncContextManager[None]:
        """The server answers requests within this block."""
        return nullcontext()

    async def abort(self, reason: str) -> None:
        """End every request with this error."""
        for service in self.loaded:
            await asyncio.to_thread(service.engine.abort, reason)

    def close(self) -> None:
        """Unlike the other methods, this one blocks, and any thread may call it."""
        for service in self.loaded:
            service.engine.close()

    @property
    def stopped(self) -> EngineError | None:
        """Why the server can answer no more requests, once that is so."""
        return None


class SingleModel(ServedModels):
    """One model, which is loaded before the server starts and lives as long as it does."""

    unloads = False

    def __init__(self, service: Service) -> None:
        self._service = service
        self.shared = service.shared
        self.default_label = service.names[0]
        self._description = ModelDescription(service.engine.settings)

    async def _acquire(self, name: str | None) -> Service:
        if name and name not in self._service.offered_names:
            raise unknown_model(name, self._service.offered_names)
        return self._service

    async def cards(self) -> list[Json]:
        return [self._service.card(name) for name in self._service.offered_names]

    async def card(self, name: str) -> Json:
        service = await self._acquire(name)
        return service.card(name or service.names[0])

    async def offers(self, name: str) -> bool:
        return name in self._service.offered_names

    async def descriptions(self) -> dict[str, ModelDescription]:
        return dict.fromkeys(self._service.offered_names, self._description)

    async def description(self, name: str | None) -> ModelDescription:
        await self._acquire(name)
        return self._description

    async def control_state(self, name: str | None) -> ControlState:
        service = await self._acquire(name)
        return service.engine.control.state

    async def unload_when_idle(self, name: str | None) -> None:
        await self._acquire(name)
        raise RequestError("this server has one model and never unloads it; with --memory-limit it would", "keep_alive")

    def loaded_models(self) -> list[ResidentModel]:
        engine = self._service.engine
        memory = "gpu" if engine.info.on_gpu else "ram"
        footprint = Counter({memory: engine.memory.weight_bytes + engine.memory.cache_bytes})
        return [ResidentModel(self._service, self._description, footprint, idle_seconds=0)]

    @property
    def stopped(self) -> EngineError | None:
        return self._service.engine.stopped
