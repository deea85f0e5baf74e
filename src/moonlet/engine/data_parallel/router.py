"""Several cores behind one front. Each is an engine, as vLLM calls a data-parallel rank, with its own requests.

A replica that stops fails its own requests, and is started again. Engines that share experts stop together.
"""

import logging
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec

from moonlet.common.errors import EngineError, LoadError
from moonlet.distributed.mesh import open_store
from moonlet.distributed.process_rank import LOOPBACK, ProcessRank
from moonlet.engine.data_parallel.balance import Load, choose, page_keys
from moonlet.engine.data_parallel.remote import ADDRESS_FLAG, Listener, RemoteEngine
from moonlet.engine.messages import Abort, Add, Command, CoreInfo, Outputs, Say, Stats, Steer
from moonlet.engine.outputs import OutputProcessor
from moonlet.engine.process import EngineProcess, Link
from moonlet.loading.machine import available_memory
from moonlet.loading.model_spec import ModelSpec

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60  # seconds before a replica is started again. The first is one, and each failed start doubles it


def free_memory() -> int | None:
    """The RAM for a machine's engines to share out. Each would find less, once the others have begun to load."""
    if sys.platform != "linux":
        raise LoadError("--data-parallel-size needs Linux.")
    return available_memory() if find_spec("psutil") else None  # a bare GPU image has none


class Router:
    def __init__(self, spec: ModelSpec, front: OutputProcessor) -> None:
        """Returns once every engine has loaded the model, or raises what the first to fail raised."""
        settings = self._settings = spec.settings
        self._front, self._memory, engines = front, free_memory(), range(settings.parallel.data_parallel_size)
        self.stats, self.infos = [Stats() for _ in engines], dict[int, CoreInfo]()
        self._links: dict[int, Link] = {}
        self._loads: dict[int, Load] = {}  # of the engines that serve, the one that was last chosen at the end
        self._engine_of: dict[int, int] = {}  # by reply
        self._lock = threading.RLock()  # the garbage collector may abort a dropped stream on a thread that holds it
        self._over, self._ready = threading.Event(), Future[None]()
        remote = [engine for engine in engines if engine not in settings.parallel.local_engines]
        # The ranks that share experts meet in this process's store, as they would in torchrun's.
        self._address = settings.parallel.rpc_address if remote else LOOPBACK
        self._store = open_store(ADDRESS_FLAG, self._address, 0)[0] if settings.parallel.shares_experts else None
        self._listener = Listener(spec, remote) if remote else None
        try:
            for engine in engines:
                threading.Thread(target=self._keep, args=(engine,), name="moonlet-keeper", daemon=True).start()
            self._ready.result()
        except BaseException:
            self.abort("Not every data-parallel rank could be started.")
            self.close()
            raise
        self.info = min(self.infos.values(), key=lambda info: info.memory.context_length)
        if (
            not settings.parallel.shares_experts
        ):  # a replica that is started again must take what the front lets through
            self._settings = settings.with_flags(max_model_len=self.info.memory.context_length)

    def send(self, command: Command) -> None:
        match command:
            case Add():
                self._add(command)
            case Steer(id) | Say(id):
                if (engine := self._engine_of.get(id)) is not None:
                    self._links[engine].send(command)
            case Abort(ids):
                for engine, own in self._release(ids).items():
                    self._links[engine].send(Abort(own))
            case _:
                with self._lock:
                    for engine, load in self._loads.items():
                        load.forget()
                        self._links[engine].send(command)

    def abort(self, reason: str) -> None:
        for link in self._end(reason):
            link.abort(reason)

    def close(self) -> None:
        for link in (links := self._end("The engine has been shut down.")):
            link.send(None)  # to all first, since engines that share experts wait for each other
        for link in links:
            link.close()
        self._store = None

    def _end(self, reason: str) -> list[Link]:
        self._over.set()
        self._front.stop(EngineError(reason))
        if self._listener:
            self._listener.close()
        with self._lock:
            return [*self._links.values()]

    def _add(self, command: Add) -> None:
        request = command.request
        keys = page_keys(request.prompt, request.cache_salt) if self._settings.cache.enable_prefix_caching else []
        with self._lock:
            if self._loads:  # or else the front is being stopped, which fails the request
                engine = choose(self._loads, keys)
                load = self._loads[engine] = self._loads.pop(engine)
                load.add(command.ids, () if request.script else keys)
                self._engine_of |= dict.fromkeys(command.ids, engine)
                self._front.place(command.ids, engine)
                self._links[engine].send(command)

    def _release(self, ids: Iterable[int]) -> dict[int, list[int]]:
        """Forget these replies. Returns those that were under way, by engine."""
        released: dict[int, list[int]] = {}
        with self._lock:
            for id in ids:
                if (engine := self._engine_of.pop(id, -1)) in self._loads:
                    self._loads[engine].replies.discard(id)
                    released.setdefault(engine, []).append(id)
        return released

    def _deliver(self, engine: int, outputs: Outputs) -> None:
        self.stats[engine], outputs.stats = outputs.stats or self.stats[engine], None
        if outputs.failures or outputs.sounds:  # the front aborts the other replies when they end
            self._release([*outputs.failures, *(id for id, sound in outputs.sounds.items() if sound.last)])
        self._front.deliver(outputs)

    def _keep(self, engine: int) -> None:
        """All the lives of one engine."""
        pause = 0
        while not self._over.wait(pause):
            life = _Life(partial(self._deliver, engine))
            try:
                self._serve(engine, self._start(engine, life).loaded().info)
                pause, reason = 1, str(life.ending.get())
            except (LoadError, OSError) as error:
                pause, reason = min(2 * pause, _LONGEST_PAUSE), str(error)
            self._lose(engine, reason)
            if not self._over.is_set():  # what is left of it must free its memory first
                self._links[engine].close()

    def _start(self, engine: int, life: "_Life") -> Link:
        settings, port = self._settings, self._store.port if self._store else 0
        wire = (
            self._listener.call_of(engine) if self._listener and engine not in settings.parallel.local_engines else None
        )
        with self._lock:
            if self._over.is_set():
                raise LoadError("The server is shutting down.")
            if wire:
                self._links[engine] = RemoteEngine(wire, life, (settings, port), engine)
            else:
                process = ProcessRank.of_engine(settings, engine, self._address, port, self._memory)
                self._links[engine] = EngineProcess(settings, life, process)
            return self._links[engine]

    def _serve(self, engine: int, info: CoreInfo) -> None:
        with self._lock:
            self.infos[engine], self._loads[engine] = info, Load(info.limits.pages)
            if self._ready.done():
                log.warning(f"Replica {engine} is serving again.")
            elif len(self.infos) == len(self.stats):
                self._loads = dict(sorted(self._loads.items()))
                self._ready.set_result(None)

    def _lose(self, engine: int, reason: str) -> None:
        with self._lock:
            lost = self._loads.pop(engine, Load(0)).replies
            for id in lost:
                self._engine_of.pop(id, None)
            self.stats[engine], others = Stats(), bool(self._loads)
            if not self._ready.done():
                self._over.set()
                self._ready.set_exception(LoadError(reason))
        if self._over.is_set():
            return
        if self._settings.parallel.shares_experts:
            self.abort(reason)
        elif not others:
            self.abort(f"Replica {engine} has stopped, and no other is serving. {reason}")
        else:
            log.warning(reason := f"Replica {engine} has stopped, and will be started again. {reason}")
            self._front.deliver(Outputs(failures=dict.fromkeys(lost, EngineError(reason))))


class _Life:
    """Stands for the front, to one engine until it stops."""

    def __init__(self, deliver: Callable[[Outputs], None]) -> None:
        self.deliver, self.ending = deliver, queue.SimpleQueue[EngineError]()
        self.stop = self.ending.put
