"""The coordinator's side of `remote_engine.py`: the core, the adapters and the trainer's controls."""

from typing import NamedTuple

from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.adapters import NamedAdapter
from moonlet.engine.control import ControlState
from moonlet.engine.core_server import CoreServer
from moonlet.engine.engine import Engine
from moonlet.engine.messages import CoreClient
from moonlet.engine.relay import Loans, Relay, RelayClient
from moonlet.engine.request import Adapter
from moonlet.ipc.rpc import Connection, remote


class AdapterLoan(NamedTuple):
    id: int
    name: str
    path: str
    digest: str


class RelayServer(CoreServer):
    """Serves the core to one API process."""

    def __init__(self, connection: Connection, engine: Engine, loans: Loans) -> None:
        super().__init__(connection)
        assert isinstance(engine.outputs, Relay)
        self._core = RelayClient(engine.outputs, engine.info, self, loans)

    def serve(self) -> None:
        """Returns once the process has gone, and has then ended its sequences."""
        self._connection.target = self
        try:
            self._connection.serve()
        finally:
            self._core.close()

    def _start_core(self, settings: EngineConfig, process: ProcessRank) -> CoreClient:
        return self._core

    def _is_responsive(self) -> bool:
        """The coordinator watches the core, and reports it as stopped if it hangs."""
        return True

    def _on_front_lost(self) -> None:
        """`serve` notices that too."""


class EngineServer:
    """It serves one API process, from many threads."""

    def __init__(self, engine: Engine, loans: Loans) -> None:
        self._engine = engine
        self._loans = loans

    @remote
    def next_seed(self) -> int:
        return self._engine.intake.next_seed()

    @remote
    def reset_prefix_cache(self, external: bool) -> None:
        self._engine.reset_prefix_cache(external)

    @remote
    def control_state(self) -> ControlState:
        return self._engine.control.state

    @remote
    def rename_version(self, version: str) -> None:
        self._engine.control.rename_version(version)

    @remote
    def pause(self, mode: str, clear_cache: bool) -> None:
        self._engine.control.pause(mode, clear_cache)

    @remote
    def resume(self) -> None:
        self._engine.control.resume()

    @remote
    def sleep(self, level: int, mode: str) -> None:
        self._engine.control.sleep(level, mode)

    @remote
    def wake_up(self, tags: list[str]) -> None:
        self._engine.control.wake_up(tags)

    @remote
    def update_from_folder(self, folder: str, version: str | None) -> None:
        self._engine.control.update_from_folder(folder, version)

    @remote
    def adapter_names(self) -> list[str]:
        return self._engine.adapters.names

    @remote
    def adapters_have_changed(self) -> bool:
        return self._engine.adapters.has_changed

    @remote
    def find_adapter(self, name: str | None) -> AdapterLoan | None:
        """None stands for the adapter that was named in place of a model."""
        adapters = self._engine.adapters
        named = adapters.default if name is None else adapters.find(name)
        return self._lend(named) if named else None

    @remote
    def load_adapter(self, name: str, path: str, replace: bool, version: int | None) -> AdapterLoan:
        return self._lend(self._engine.adapters.load(name, path, replace, version))

    @remote
    def unload_adapter(self, name: str) -> None:
        self._engine.adapters.unload(name)

    @remote
    def adapter_in_memory(self, loan: int) -> tuple[Adapter, int]:
        """Returns the adapter as the cores know it, with a second loan that keeps it there."""
        named = self._loans.objects[loan]
        assert isinstance(named, NamedAdapter)
        adapter = self._engine.adapters.in_memory(named)
        return adapter, self._loans.lend(adapter)

    def _lend(self, named: NamedAdapter) -> AdapterLoan:
        return AdapterLoan(self._loans.lend(named), named.name, named.path, named.digest)
