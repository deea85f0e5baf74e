"""The core's side of `operations.py`. It runs between the core's steps, on the core's thread."""

from collections.abc import Iterator

from moonlet.common.errors import MoonletError
from moonlet.engine.admission import Admission
from moonlet.engine.messages import NO_REPLY, Call, EngineCoreOutputs
from moonlet.engine.operations import (
    AddAdapter,
    ClearCache,
    FinishWeights,
    OffloadWeights,
    Operation,
    Pause,
    PauseMode,
    PrepareWeights,
    RemoveAdapter,
    RestoreCache,
    RestoreWeights,
    Resume,
)
from moonlet.engine.stages.stage import failure
from moonlet.engine.stages.text import TextStage
from moonlet.engine.transfers import store_remaining_pages
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.worker import Worker


class CoreOperator:
    def __init__(self, text: TextStage, workers: WorkerGroup, adapter_slots: int) -> None:
        self.admission = Admission(adapter_slots)
        self.has_cache = True
        self._text = text
        self._workers = workers
        self._outputs = EngineCoreOutputs()  # what the front has yet to be told
        self._pauses: dict[int, PauseMode] = {}  # the calls that wait for the core to come to rest
        self._unwanted_adapters: set[int] = set()

    def handle(self, call: Call) -> None:
        if isinstance(call.operation, Pause):
            self._pause(call.operation.mode)
            self._pauses[call.id] = call.operation.mode
        else:
            self._reply(call.id, self._perform(call.operation))

    def before_step(self) -> Iterator[EngineCoreOutputs]:
        """Starts the requests that may start, and drops the adapters that nothing needs any more."""
        if self.admission.has_requests:
            for command in self.admission.release(self._adapters_in_use()):
                try:
                    self._text.add(command)
                except Exception as error:
                    self._outputs.failures |= dict.fromkeys(command.ids, failure(error))
        if self._unwanted_adapters:
            for id in self._unwanted_adapters - self._adapters_in_use() - self.admission.held_adapters:
                self._unwanted_adapters.remove(id)
                self._workers.broadcast(Worker.remove_adapter, id)
        yield from self._take_outputs()

    def after_step(self, idle: bool) -> Iterator[EngineCoreOutputs]:
        """A pause is answered once no step is under way, and every token has gone to the front."""
        if not (idle and self._pauses):
            return
        for id, mode in list(self._pauses.items()):
            if mode != "wait" or not self._text.sequences:
                del self._pauses[id]
                self._reply(id, None)
        yield from self._take_outputs()

    def _take_outputs(self) -> Iterator[EngineCoreOutputs]:
        outputs = self._outputs
        if outputs.replies or outputs.aborted or outputs.failures:
            self._outputs = EngineCoreOutputs()
            yield outputs

    def _reply(self, id: int, error: MoonletError | None) -> None:
        if id != NO_REPLY:
            self._outputs.replies[id] = error

    def _adapters_in_use(self) -> set[int]:
        return {each.request.adapter.id for each in self._text.sequences.values() if each.request.adapter}

    def _pause(self, mode: PauseMode) -> None:
        self.admission.paused = True
        self._text.paused = mode != "wait"
        if mode == "abort":
            ids = [*self._text.sequences, *self.admission.held_ids]
            self.admission.remove(ids)
            for id in ids:
                self._text.remove(id)
            self._outputs.aborted += ids

    def _perform(self, operation: Operation) -> MoonletError | None:
        """An operation that fails on some rank returns its error. Any error that is raised ends the core."""
        workers = self._workers
        match operation:
            case AddAdapter(id, factors):
                return workers.attempt(Worker.add_adapter, id, factors)
            case RemoveAdapter(id):
                self._unwanted_adapters.add(id)
            case Resume():
                self.admission.paused = False
                self._text.paused = False
            case ClearCache(release):
                self._clear_cache(release)
            case RestoreCache() if not self.has_cache:
                return self._restore_cache()
            case OffloadWeights(keep_in_ram):
                return workers.attempt(Worker.offload_weights, keep_in_ram)
            case RestoreWeights():
                return workers.attempt(Worker.restore_weights)
            case PrepareWeights(update):
                return workers.attempt(Worker.prepare_weights, update)
            case FinishWeights(commit):
                workers.broadcast(Worker.finish_weights, commit)
                self._drop_old_objects()
        return None

    def _clear_cache(self, release: bool) -> None:
        scheduler = self._text.scheduler
        scheduler.preempt_all()
        if self.has_cache and scheduler.cache.connector:
            store_remaining_pages([scheduler.cache.connector])
        scheduler.cache.reset()
        if release and self.has_cache:
            self.has_cache = False
            self._workers.broadcast(Worker.release_cache)
            self._drop_old_objects()

    def _restore_cache(self) -> MoonletError | None:
        error = self._workers.attempt(Worker.restore_cache)
        if error:
            self._workers.broadcast(Worker.release_cache)
            self._drop_old_objects()
        else:
            self.has_cache = True
            self._renew_executor()
        return error

    def _drop_old_objects(self) -> None:
        """The old executor is the last that refers to the network or the runners that the workers have let go of."""
        self._renew_executor()
        self._workers.broadcast(Worker.collect_garbage)

    def _renew_executor(self) -> None:
        """The new one refers to the worker's new network and runners, and has no outputs of the old encoders."""
        self._text.executor = self._text.executor.renewed()
