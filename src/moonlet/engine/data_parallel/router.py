"""Several cores behind one front. Each is an engine, as vLLM calls a data-parallel rank, with its own requests.

A replica that dies or hangs fails its own requests, and is started again. Engines that share experts stop together.
"""

import logging
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec

from moonlet.common.errors import EngineError, LoadError, MoonletError
from moonlet.common.machine import available_memory
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import LOOPBACK, ProcessRank
from moonlet.distributed.rendezvous import open_store
from moonlet.engine.core_client import EngineProcess, RemoteCore
from moonlet.engine.data_parallel.balance import EngineLoad, choose_engine, routing_keys
from moonlet.engine.data_parallel.calls import BroadcastCalls
from moonlet.engine.data_parallel.remote import ADDRESS_FLAG, HeadlessListener
from moonlet.engine.messages import (
    Abort,
    AddPoolingRequest,
    AddRequest,
    AddSpeechText,
    Call,
    Command,
    CoreInfo,
    EngineCoreOutputs,
    ResetPrefixCache,
    SetAllowedTokens,
    Stats,
)
from moonlet.engine.operations import ClearCache
from moonlet.engine.outputs import OutputProcessor
from moonlet.loading.model_spec import ModelSpec

log = logging.getLogger(__name__)

_MAX_RESTART_DELAY = 60  # seconds. The first delay is one, and each failed start doubles it


def free_memory() -> int | None:
    """Returns the RAM for a machine's engines to share out. Each would find less once the others had begun to load."""
    if sys.platform != "linux":
        raise LoadError("--data-parallel-size needs Linux.")
    return available_memory() if find_spec("psutil") else None  # a bare GPU image has none


def process_name(settings: EngineConfig, engine: int) -> str:
    parallel = settings.parallel
    return f"Rank {engine * parallel.ranks}" if parallel.shares_experts else "The engine's process"


class DataParallelRouter:
    def __init__(self, spec: ModelSpec, front: OutputProcessor) -> None:
        """Returns once every engine has loaded the model, or raises what the first to fail raised."""
        parallel = spec.settings.parallel
        engines = range(parallel.data_parallel_size)
        self._settings = spec.settings
        self._front = front
        self._memory = free_memory()
        self.stats = [Stats() for _ in engines]
        self.infos: dict[int, CoreInfo] = {}
        self.clients: dict[int, RemoteCore] = {}
        self._loads: dict[int, EngineLoad] = {}  # of the engines that serve, with the one last chosen at the end
        self._engine_of_sequence: dict[int, int] = {}
        self._lock = threading.RLock()  # the garbage collector may abort a dropped stream on a thread that holds it
        self._calls = BroadcastCalls()
        self._closing = threading.Event()
        self._ready = Future[None]()

        remote_engines = [engine for engine in engines if engine not in parallel.local_engines]
        self._address = parallel.rpc_address if remote_engines else LOOPBACK
        # The ranks that share experts meet in this process's store, as they would in torchrun's.
        self._store = open_store(ADDRESS_FLAG, self._address, 0).store if parallel.shares_experts else None
        self._listener = HeadlessListener(spec, remote_engines) if remote_engines else None
        try:
            for engine in engines:
                threading.Thread(target=self._supervise, args=(engine,), name="moonlet-supervisor", daemon=True).start()
            self._ready.result()
        except BaseException:
            self.abort("Not every data-parallel rank could be started.")
            self.close()
            raise

        self.info = min(self.infos.values(), key=lambda info: info.memory.context_length)
        if not parallel.shares_experts:
            # A replica that is started again must take every prompt that the front lets through.
            self._settings = spec.settings.with_flags(max_model_len=self.info.memory.context_length)

    def send(self, command: Command) -> None:
        match command:
            case AddRequest() | AddPoolingRequest():
                self._add(command)
            case SetAllowedTokens() | AddSpeechText():
                engine = self._engine_of_sequence.get(command.id)
                if engine is not None:
                    self.clients[engine].send(command)
            case Abort():
                for engine, ids in self._release(command.ids).items():
                    self.clients[engine].send(Abort(ids))
            case Call():
                with self._lock:
                    self._calls.begin(command, self._loads)
                    for engine, load in self._loads.items():
                        if isinstance(command.operation, ClearCache):
                            load.reset_prefix_cache()
                        self.clients[engine].send(command)
            case ResetPrefixCache():
                with self._lock:
                    for engine, load in self._loads.items():
                        load.reset_prefix_cache()
                        self.clients[engine].send(command)

    def abort(self, reason: str) -> None:
        for client in self._stop(reason):
            client.abort(reason)

    def close(self) -> None:
        clients = self._stop("The engine has been shut down.")
        for client in clients:  # all are told first, since engines that share experts wait for each other
            client.begin_shutdown()
        for client in clients:
            client.close()
        self._store = None

    def _stop(self, reason: str) -> list[RemoteCore]:
        self._closing.set()
        self._front.stop(EngineError(reason))
        if self._listener:
            self._listener.close()
        with self._lock:
            return list(self.clients.values())

    def _add(self, command: AddRequest | AddPoolingRequest) -> None:
        keys = []
        is_script = False
        if isinstance(command, AddRequest) and self._settings.cache.enable_prefix_caching:
            request = command.request
            keys = routing_keys(request.prompt, (request.tenant, request.cache_salt))
            is_script = bool(request.script)
        with self._lock:
            if not self._loads:  # the front is being stopped, which fails the request
                return
            # An engine that hangs finishes nothing, but it may well look the least busy.
            responsive = {engine: load for engine, load in self._loads.items() if self.clients[engine].responsive}
            engine = choose_engine(responsive or self._loads, keys)
            self._loads[engine] = self._loads.pop(engine)
            self._loads[engine].add(command.ids, () if is_script else keys)
            self._engine_of_sequence |= dict.fromkeys(command.ids, engine)
            self._front.assign_engine(command.ids, engine)
            self.clients[engine].send(command)

    def _release(self, ids: Iterable[int]) -> dict[int, list[int]]:
        """Forgets these sequences. Returns those that were running, by engine."""
        released: dict[int, list[int]] = {}
        with self._lock:
            for id in ids:
                engine = self._engine_of_sequence.pop(id, -1)
                if engine in self._loads:
                    self._loads[engine].running.discard(id)
                    released.setdefault(engine, []).append(id)
        return released

    def _deliver(self, engine: int, outputs: EngineCoreOutputs) -> None:
        if outputs.stats:
            self.stats[engine] = outputs.stats
            outputs.stats = None
        if outputs.replies:
            with self._lock:
                outputs.replies = self._calls.answer(engine, outputs.replies)
        ended = outputs.ended
        if ended:
            self._release(ended)
        self._front.deliver(outputs)

    def _supervise(self, engine: int) -> None:
        """Starts an engine, and starts it again each time that it stops."""
        delay = 0
        while not self._closing.wait(delay):
            front = _EngineFront(partial(self._deliver, engine))
            try:
                self._on_ready(engine, self._start(engine, front))
                reason = str(front.stop_reasons.get())
                delay = 1
            except (LoadError, OSError) as error:
                reason = str(error)
                delay = min(2 * delay, _MAX_RESTART_DELAY)
            self._on_stopped(engine, reason)
            if not self._closing.is_set():  # what is left of it must free its memory first
                self.clients[engine].close()

    def _start(self, engine: int, front: "_EngineFront") -> CoreInfo:
        settings = self._settings
        store_port = self._store.port if self._store else 0
        client: RemoteCore
        if self._listener and engine not in settings.parallel.local_engines:
            process = ProcessRank(port=store_port)
            client = self._listener.wait_for(engine, front)
        else:
            process = ProcessRank.of_engine(settings, engine, self._address, store_port, self._memory)
            client = EngineProcess(front, process_name(settings, engine))
        with self._lock:
            if self._closing.is_set():
                client.close()
                raise LoadError("The server is shutting down.")
            self.clients[engine] = client
        return client.load(settings, process).info

    def _on_ready(self, engine: int, info: CoreInfo) -> None:
        with self._lock:
            self.infos[engine] = info
            self._loads[engine] = EngineLoad(info.memory.pages)
            if self._ready.done():
                for call in self._calls.to_catch_up():
                    self.clients[engine].send(call)
                log.warning(f"Replica {engine} is serving again.")
            elif len(self.infos) == len(self.stats):
                self._loads = dict(sorted(self._loads.items()))
                self._ready.set_result(None)

    def _on_stopped(self, engine: int, reason: str) -> None:
        with self._lock:
            lost_ids = self._loads.pop(engine).running if engine in self._loads else set()
            for id in lost_ids:
                self._engine_of_sequence.pop(id, None)
            self.stats[engine] = Stats()
            others_serve = bool(self._loads)
            replies = self._calls.lose(engine)
            if not self._ready.done():
                self._closing.set()
                self._ready.set_exception(LoadError(reason))
        if self._closing.is_set():
            return
        if self._settings.parallel.shares_experts:
            self.abort(reason)
        elif not others_serve:
            self.abort(f"Replica {engine} has stopped, and no other is serving. {reason}")
        else:
            message = f"Replica {engine} has stopped, and will be started again. {reason}"
            log.warning(message)
            failures: dict[int, MoonletError] = dict.fromkeys(lost_ids, EngineError(message))
            self._front.deliver(EngineCoreOutputs(failures=failures, replies=replies))


class _EngineFront:
    """The `Front` of one engine. When that engine stops, its supervisor hears of it, and the real front does not."""

    def __init__(self, deliver: Callable[[EngineCoreOutputs], None]) -> None:
        self._deliver = deliver
        self.stop_reasons = queue.SimpleQueue[EngineError]()

    def deliver(self, outputs: EngineCoreOutputs) -> None:
        self._deliver(outputs)

    def stop(self, reason: EngineError) -> None:
        self.stop_reasons.put(reason)
