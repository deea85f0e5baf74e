"""The `Engine` of one of several API processes. It has a front of its own, and asks the coordinator for the rest."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.adapters import AdapterRegistry, NamedAdapter
from moonlet.engine.calls import CoreCalls
from moonlet.engine.control import ControlState, EngineControl, check_sleep_level
from moonlet.engine.core_client import RemoteCore
from moonlet.engine.engine import Engine, make_prompter, output_processor_for
from moonlet.engine.messages import CoreInfo, Front, Stats
from moonlet.engine.operations import RemoveAdapter
from moonlet.engine.request import Adapter
from moonlet.entrypoints.api.processes.engine_server import AdapterLoan, EngineServer
from moonlet.entrypoints.api.processes.sockets import CoordinatorCalls
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.rpc import Connection
from moonlet.loading.model_spec import ModelSpec


class RemoteEngine(Engine):
    def __init__(
        self, settings: EngineConfig, to_core: SocketChannel, coordinator: CoordinatorCalls, adapters_may_change: bool
    ) -> None:
        spec = ModelSpec.of(settings, update=False)
        self._coordinator = coordinator
        self.prompter = make_prompter(spec, trusted=False)
        self.outputs = output_processor_for(spec)
        self.client = _RelayedCore(to_core, self.outputs).load(settings, ProcessRank())
        self._set_up_front(spec)
        self.control = RemoteControl(coordinator)
        self.adapters = RemoteAdapters(coordinator, self.outputs.calls, adapters_may_change)
        if settings.sampling.seed is not None:  # Each process would otherwise give out the same seeds.
            self.intake.next_seed = partial(coordinator.call, EngineServer.next_seed)

    @property
    def cores(self) -> list[tuple[CoreInfo, Stats]]:
        """The coordinator reports on them."""
        return []

    def reset_prefix_cache(self, external: bool = False) -> None:
        """This waits, so that the client's next request comes after it, whichever process gets that."""
        self._coordinator.call(EngineServer.reset_prefix_cache, external)


class _RelayedCore(RemoteCore):
    def __init__(self, channel: SocketChannel, front: Front) -> None:
        super().__init__(Connection(channel), front, "The server's first process")
        self._channel = channel

    def _disconnect(self, grace_seconds: float) -> None:
        self._channel.close()

    def _describe_loss(self, error: OSError) -> str:
        return f"The connection to the engine is lost ({error})."


class RemoteControl(EngineControl):
    """It has what the server's routes use of an `EngineControl`, and none of its state."""

    def __init__(self, coordinator: CoordinatorCalls) -> None:
        self._coordinator = coordinator

    @property
    def state(self) -> ControlState:
        return self._coordinator.call(EngineServer.control_state)

    def rename_version(self, version: str) -> None:
        self._coordinator.call(EngineServer.rename_version, version)

    def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        self._coordinator.call(EngineServer.pause, mode, clear_cache)

    def resume(self) -> None:
        self._coordinator.call(EngineServer.resume)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        check_sleep_level(level)  # here too, since not every integer can be sent
        self._coordinator.call(EngineServer.sleep, level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        self._coordinator.call(EngineServer.wake_up, list(tags or ()))

    def update_from_folder(self, folder: str, version: str | None = None) -> None:
        self._coordinator.call(EngineServer.update_from_folder, folder, version)


@dataclass(eq=False, kw_only=True)
class _BorrowedAdapter(NamedAdapter):
    loan: int


class RemoteAdapters(AdapterRegistry):
    """It has what the server's routes use of an `AdapterRegistry`, and none of its state.

    The coordinator keeps each object that it has lent until this process's copy is collected.
    """

    def __init__(self, coordinator: CoordinatorCalls, calls: CoreCalls, may_change: bool) -> None:
        self._coordinator = coordinator
        self._calls = calls
        self._fixed_names = None if may_change else coordinator.call(EngineServer.adapter_names)
        self.default = self._find(None)

    @property
    def names(self) -> list[str]:
        if self._fixed_names is None:
            return self._coordinator.call(EngineServer.adapter_names)
        return self._fixed_names

    @property
    def has_changed(self) -> bool:
        return self._coordinator.call(EngineServer.adapters_have_changed)

    def find(self, name: str | None) -> NamedAdapter | None:
        return self._find(name) if name in self.names else None

    def load(self, name: str, path: str, replace: bool = False, version: int | None = None) -> NamedAdapter:
        return self._borrow(self._coordinator.call(EngineServer.load_adapter, name, path, replace, version))

    def unload(self, name: str) -> None:
        self._coordinator.call(EngineServer.unload_adapter, name)

    def in_memory(self, named: NamedAdapter) -> Adapter:
        assert isinstance(named, _BorrowedAdapter)
        adapter, loan = self._coordinator.call(EngineServer.adapter_in_memory, named.loan)
        self._end_loan_with(adapter, loan)
        return adapter

    def _find(self, name: str | None) -> NamedAdapter | None:
        loan = self._coordinator.call(EngineServer.find_adapter, name)
        return self._borrow(loan) if loan else None

    def _borrow(self, loan: AdapterLoan) -> NamedAdapter:
        named = _BorrowedAdapter(loan.name, loan.path, files=None, digest=loan.digest, loaded=None, loan=loan.id)
        self._end_loan_with(named, loan.id)
        return named

    def _end_loan_with(self, copy: object, loan: int) -> None:
        """The message goes the way of the requests, so it cannot overtake one that has the adapter."""
        weakref.finalize(copy, self._calls.notify, RemoveAdapter(loan)).atexit = False
