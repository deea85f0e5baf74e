"""The first process of a server with `--api-server-count`. It serves no HTTP itself.

It has the engine and all state that requests share. It accepts each connection, and hands it to the API process that
has the fewest. An API process that dies or hangs loses its own connections, and is started again.
"""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from prometheus_client import generate_latest

from moonlet.common.errors import LoadError, MoonletError
from moonlet.common.lru import LruCache
from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import Engine
from moonlet.engine.relay import Relay
from moonlet.entrypoints.api.http_server import FAILING_SECONDS, shutdown_reason
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.processes.api_client import ApiProcessClient
from moonlet.entrypoints.api.processes.api_process import API_PROGRAM, ApiProcess, ApiSetup
from moonlet.entrypoints.api.processes.metric_totals import FamilyValues, MetricTotals, read_metrics
from moonlet.entrypoints.api.processes.state_server import CacheName, EncodedValue
from moonlet.entrypoints.api.service import Service
from moonlet.ipc.fork_server import ForkServer
from moonlet.ipc.rpc import Result

log = logging.getLogger(__name__)

# Ticks are counted, and not timed, so that a machine that was suspended as a whole has missed none.
_TICK_SECONDS = 0.1
_SUSPECT_TICKS = 30
_HUNG_TICKS = 300
_STARTING_TICKS = 3000
_ANSWER_SECONDS = 3  # for an API process to give its metrics or its load
# Once the engine has stopped, an API process may report that, and then wait twice for its clients.
_ENDING_SECONDS = 3 * FAILING_SECONDS + 1


class Coordinator:
    def __init__(self, settings: EngineConfig, options: ServerOptions) -> None:
        """Returns once the model is loaded and every API process is ready."""
        self.caches: dict[CacheName, LruCache[EncodedValue]] = {}
        self._processes: list[ApiProcessClient] = []  # It is replaced and never changed, since many threads read it.
        self._metrics_of_ended: list[FamilyValues] = []
        self._metrics_lock = threading.Lock()
        self._stop_accepting = threading.Event()

        with ExitStack() as cleanup:
            self._fork_server = ForkServer(API_PROGRAM, [])  # It imports while the model loads.
            cleanup.callback(self._fork_server.close)
            self._engine = Engine(settings, outputs=Relay())
            cleanup.callback(self._engine.close)
            self.service = Service(self._engine, options)
            self._setup = _setup_of(self.service)
            self._processes = [self._start_process() for _ in range(options.api_server_count)]
            for process in self._processes:
                try:
                    process.started.result()
                except OSError:
                    raise LoadError(f"An API process died as it started ({process.child.describe_exit()}).") from None
            self.close = cleanup.pop_all().close

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serves until a signal comes or the engine stops. It then raises that signal again, or the engine's error."""
        accepting = threading.Thread(target=self._accept, args=(listener,), name="moonlet-accept", daemon=True)
        with _caught_signals() as signals:
            accepting.start()
            on_ready()
            while not signals and not self._engine.stopped:
                time.sleep(_TICK_SECONDS)
                self._replace_failed_processes()
            fault = self._engine.stopped
            if fault:  # For a while, /health is to say why.
                self._wait_for_processes(FAILING_SECONDS, give_up=lambda: bool(signals))
            self._stop_accepting.set()
            accepting.join(_ANSWER_SECONDS)
            self._drain(signals)
            self.close()
        if fault:
            raise fault

    def metrics_text(self) -> bytes:
        """A process that does not answer in time counts as it did before, and so does a dead one. No counter falls."""
        with self._metrics_lock:
            for process, families in self._ask_all(ApiProcess.metrics).items():
                process.last_metrics = families
            own = read_metrics(self.service.shared.metrics.registry)
            of_running = [process.last_metrics for process in self._processes]
            return generate_latest(MetricTotals(chain(own, self._metrics_of_ended, *of_running)))

    def server_load(self) -> int:
        return sum(self._ask_all(ApiProcess.load).values())

    def _ask_all(self, method: Callable[[Any], Result]) -> dict[ApiProcessClient, Result]:
        asked = [process for process in self._processes if process.is_serving and _is_responsive(process)]
        replies = {process: process.child.connection.call(method) for process in asked}
        wait(replies.values(), _ANSWER_SECONDS)
        return {process: reply.result() for process, reply in replies.items() if reply.done() and not reply.exception()}

    def _start_process(self) -> ApiProcessClient:
        return ApiProcessClient(self._fork_server.fork(), self._setup, self.service, self)

    def _replace_failed_processes(self) -> None:
        for process in self._processes:
            if not process.started.done():
                process.starting_ticks += 1
                if process.starting_ticks > _STARTING_TICKS:
                    self._remove(process)
                    log.warning("An API process could not be started again. It hung.")
                continue
            process.silent_ticks += 1
            if process.is_serving and process.silent_ticks <= _HUNG_TICKS:
                continue
            self._remove(process)
            start_error = process.started.exception()
            if start_error:  # A further attempt would fail in the same way.
                log.warning(f"An API process could not be started again. {start_error}")
            elif not self._engine.stopped:
                cause = "it hung" if process.silent_ticks > _HUNG_TICKS else process.child.describe_exit()
                log.warning(f"An API process has stopped ({cause}), and will be started again.")
                self._start_replacement()
        if not self._processes:
            self._engine.abort("No API process is left; the log has the cause.")

    def _start_replacement(self) -> None:
        try:
            self._processes = [*self._processes, self._start_process()]
        except (OSError, MoonletError) as error:
            log.warning(f"An API process could not be started again. {error}")

    def _remove(self, process: ApiProcessClient) -> None:
        process.close(grace_seconds=_TICK_SECONDS)
        with self._metrics_lock:
            self._processes = [other for other in self._processes if other is not process]
            self._metrics_of_ended = read_metrics(MetricTotals([*self._metrics_of_ended, *process.last_metrics]))

    def _accept(self, listener: socket.socket) -> None:
        listener.settimeout(_TICK_SECONDS)
        with listener:
            while not self._stop_accepting.is_set():
                try:
                    client, _ = listener.accept()
                except TimeoutError:
                    continue
                except OSError as error:  # as with too many open files
                    log.warning(f"A connection could not be accepted ({error}).")
                    time.sleep(_TICK_SECONDS)
                    continue
                with client:
                    self._hand_over(client)

    def _hand_over(self, client: socket.socket) -> None:
        """The client waits while no process can take it, as when all are being started again."""
        while not self._stop_accepting.is_set():
            serving = [process for process in self._processes if process.is_serving]
            for process in sorted(serving, key=_order_of_turns):
                with suppress(OSError):
                    process.hand_over(client)
                    return
            time.sleep(_TICK_SECONDS)

    def _drain(self, signals: list[int]) -> None:
        """Running requests get --shutdown-timeout seconds. Then, or on Ctrl-C, they end with an error."""
        for process in self._processes:
            if process.is_serving:
                process.drain()
            else:
                process.close()

        def is_interrupted() -> bool:
            return signal.SIGINT in signals

        timeout = self.service.options.shutdown_timeout
        if not self._wait_for_processes(timeout, give_up=lambda: is_interrupted() or bool(self._engine.stopped)):
            self._engine.abort(shutdown_reason(is_interrupted()))
            self._wait_for_processes(_ENDING_SECONDS, give_up=lambda: False)
        for process in self._processes:
            process.close()

    def _wait_for_processes(self, seconds: float, give_up: Callable[[], bool]) -> bool:
        """Returns whether they have all ended."""
        deadline = time.monotonic() + seconds
        while not all(process.has_ended for process in self._processes):
            if give_up() or time.monotonic() > deadline:
                return False
            time.sleep(_TICK_SECONDS / 10)
        return True


def _setup_of(service: Service) -> ApiSetup:
    """The processes share out the cache of media, and all know the size of the one budget."""
    settings = service.engine.settings
    media_cache_gb = settings.media.mm_processor_cache_gb / service.options.api_server_count
    options = replace(service.options, request_memory_bytes=service.budget.capacity)
    return ApiSetup(settings.with_flags(mm_processor_cache_gb=media_cache_gb), options, service.loaded_at)


def _is_responsive(process: ApiProcessClient) -> bool:
    return process.silent_ticks < _SUSPECT_TICKS


def _order_of_turns(process: ApiProcessClient) -> tuple[bool, int, float]:
    """Among processes with equally many connections, the one that has waited longest is first."""
    return not _is_responsive(process), process.open_connections, process.last_handed_at


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """As under uvicorn, the signals that end a server are noted during the block, and raised again after it."""
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[-1])
