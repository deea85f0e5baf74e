"""How a request finds the `Service` of the model that it names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from moonlet.common.errors import EngineError
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.service import Service, unknown_model
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.transport import Json


class ServedModels(ABC):
    """The models that a server offers. Its methods are called on the event loop."""

    shared: SharedState
    default_label = ""  # the `model_name` in the metrics of a request that reaches no model

    async def service(self, name: str | None) -> Service:
        """Return the named model, or without a name the default one, after loading it if need be.

        The model stays loaded until the current request's response, or its WebSocket, has ended.
        """
        service = await self._acquire(name)
        current_record().model = service.names[0]
        return service.for_name(name)

    @abstractmethod
    async def _acquire(self, name: str | None) -> Service: ...

    @abstractmethod
    async def cards(self) -> list[Json]:
        """Return the entries of /v1/models."""

    @abstractmethod
    async def card(self, name: str) -> Json:
        """Return one model's entry in full, without loading its weights."""

    @property
    @abstractmethod
    def loaded(self) -> Sequence[Service]: ...

    @property
    def stopped(self) -> EngineError | None:
        """Why the server can answer no more requests, once that is so."""
        return None


class SingleModel(ServedModels):
    """One model, which is loaded before the server starts and lives as long as it does."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.shared = service.shared
        self.default_label = service.names[0]

    async def _acquire(self, name: str | None) -> Service:
        if name and name not in self._service.offered_names:
            raise unknown_model(name, self._service.offered_names)
        return self._service

    async def cards(self) -> list[Json]:
        return [self._service.card(name) for name in self._service.offered_names]

    async def card(self, name: str) -> Json:
        service = await self._acquire(name)
        return service.card(name)

    @property
    def loaded(self) -> Sequence[Service]:
        return [self._service]

    @property
    def stopped(self) -> EngineError | None:
        return self._service.engine.stopped
