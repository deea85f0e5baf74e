"""The thread that owns the model. Other threads reach it through a queue, and never wait on a step.

All torch work happens here, loading included. OpenMP keeps a pool for each thread that uses it, and
stops spinning between ops once the pools outnumber the cores.
"""

import contextlib
import logging
import queue
import sys
import threading
import time
from concurrent.futures import Future, InvalidStateError

import torch

from moonlet.common.errors import EngineError, LoadError, MoonletError, RankError
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.core import EngineCore
from moonlet.engine.messages import Abort, AddPoolingRequest, AddRequest, Command, EngineCoreOutputs, Front, Stats
from moonlet.engine.pooling.encoder_core import EncoderCore
from moonlet.engine.stages.stage import failure
from moonlet.loading.encoder import load_encoder
from moonlet.loading.load import load
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.preflight import preflight
from moonlet.loading.progress import shown_progress

log = logging.getLogger(__name__)

Core = EngineCore | EncoderCore


class EngineLoop:
    def __init__(self, spec: ModelSpec, front: Front, process: ProcessRank) -> None:
        """Returns once the model is loaded, or raises what loading raised."""
        self._front = front
        self._process = process
        self._stats = Stats()
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self.send = self._inbox.put
        self._closing = False
        self._waiting = True  # for a command, as opposed to working on a step
        self._built: Future[Core] = Future()
        self._done = threading.Event()  # the thread has ended, or is given up on
        self._thread = threading.Thread(target=self._run, args=(spec,), name="moonlet-engine", daemon=True)

        with preflight(spec, process):
            self._mesh = Mesh(spec.settings, process) if process.size > 1 else None
            self._thread.start()
            try:
                self.core = self._built.result()
            except BaseException as error:
                reason = str(error) if isinstance(error, LoadError) else f"Rank {process.rank} did not finish loading."
                self.abort(reason)
                self.close()
                raise
        self.info = self.core.info

    def busy_cpu_seconds(self) -> float | None:
        """Returns the processor time of the engine's thread while it has work, so that a stall can be noticed.

        The ranks of a split model also wait for each other, so their stalls are left to the mesh's watch.
        """
        if self._waiting or self._mesh or self._done.is_set() or self._cpu_clock is None:
            return None
        return time.clock_gettime(self._cpu_clock)

    def abort(self, reason: str) -> None:
        if self._mesh:
            self._mesh.watch.fail(reason)
        else:
            self._abandon(reason)

    def close(self) -> None:
        self._closing = True
        self._wake()
        if self._thread.is_alive() and self._thread is not threading.current_thread():  # a fork has no such thread
            self._done.wait()
            self._thread.join(1)

    def _wake(self) -> None:
        self.send(Abort(()))

    def _abandon(self, reason: str) -> None:
        """Fails every request now, from any thread. The engine's own may be stuck in a step for good."""
        self._front.stop(EngineError(reason))
        self._closing = True
        self._wake()
        with contextlib.suppress(InvalidStateError):
            self._built.set_exception(LoadError(reason))
        self._done.set()

    def _run(self, spec: ModelSpec) -> None:
        mesh = self._mesh
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else None
        try:
            with torch.inference_mode():
                core = self._build(spec)
                self._built.set_result(core)
                self._loop(core)
            self._front.stop(EngineError("The engine has been shut down."))
        except BaseException as error:
            known = isinstance(error, MoonletError)
            fault = str(error) if known else "The engine has died; the log has the cause."
            if self._built.done() and not known and not self._done.is_set():
                log.exception("The engine has died.")
            if not isinstance(error, RankError):
                with contextlib.suppress(InvalidStateError):
                    self._built.set_exception(error)
            if mesh:  # the watch is asked before the requests are told, since it may know the cause of a RankError
                mesh.watch.fail(fault, isinstance(error, RankError))
                fault = mesh.watch.failure or fault
            self._front.stop(EngineError(fault))
        else:
            if mesh and not mesh.watch.failure:
                mesh.close()
        finally:
            self._done.set()

    def _build(self, spec: ModelSpec) -> Core:
        if self._mesh:
            self._mesh.watch.busy = lambda: not self._waiting
            self._mesh.watch.start(self._abandon)
        with shown_progress() as show:

            def progress(done: int, total: int) -> None:
                if self._closing:
                    raise LoadError("Loading was interrupted.")
                if not self._process.slot:  # a machine shows one bar
                    show(done, total)

            if spec.pooling and spec.pooling.is_encoder:
                return EncoderCore(spec.settings, load_encoder(spec, progress, self._process))
            return EngineCore(spec.settings, load(spec, progress, self._process, self._mesh))

    def _loop(self, core: Core) -> None:
        if self._mesh and self._mesh.lockstep:
            self._mesh.lockstep.listen(self._wake)
        while not self._closing:
            idle = True
            for outputs in core.step():
                idle = False
                self._deliver(core, outputs)
                # The next token of a sequence with a grammar cannot be sampled until the front has answered this one.
                while (core.awaits_grammar or not self._inbox.empty()) and not self._closing:
                    self._handle_next_command(core)
            if idle:
                self._deliver(core, EngineCoreOutputs())
                self._handle_next_command(core)
                while not self._inbox.empty():
                    self._handle_next_command(core)
        if not self._done.is_set():
            core.close()
            self._deliver(core, EngineCoreOutputs())

    def _handle_next_command(self, core: Core) -> None:
        self._waiting = True
        command = self._inbox.get()
        self._waiting = False
        try:
            core.handle(command)
        except Exception as error:
            if not isinstance(command, AddRequest | AddPoolingRequest):
                raise
            self._deliver(core, EngineCoreOutputs(failures=dict.fromkeys(command.ids, failure(error))))

    def _deliver(self, core: Core, outputs: EngineCoreOutputs) -> None:
        stats = core.stats
        if stats != self._stats:
            outputs.stats = self._stats = stats
        has_results = outputs.tokens or outputs.pooled or outputs.sounds or outputs.failures or outputs.aborted
        if has_results or outputs.replies or outputs.stats:
            self._front.deliver(outputs)
