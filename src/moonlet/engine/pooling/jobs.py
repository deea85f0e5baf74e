"""The front's side of pooling requests. It sends their prompts to the core, and gathers the results."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from numpy.typing import NDArray

from moonlet.common.errors import EngineError, MoonletError
from moonlet.common.pooling import PooledOutput
from moonlet.engine.messages import Abort, AddPoolingRequest, EngineCoreOutputs
from moonlet.engine.outputs import OutputProcessor
from moonlet.inputs.pooling_prompt import PoolingPrompt


class PooledPrompt(NamedTuple):
    """What the core has made of one prompt."""

    data: NDArray[Any]
    cached_tokens: int
    scheduled_at: float  # by `time.monotonic`
    ended_at: float


class PoolingRequest(NamedTuple):
    """It has been checked against the model."""

    prompts: Sequence[PoolingPrompt]
    finish: Callable[[Sequence[PooledPrompt]], list[PooledOutput]]  # A similarity takes two prompts for one output.
    tenant: str
    priority: int
    cache_salt: str


class PoolingJob:
    """Nothing runs until it is started or waited for. It ends when all its prompts have, or when one fails."""

    def __init__(self, request: PoolingRequest, processor: "PoolingProcessor") -> None:
        self.request = request
        self.results: dict[int, PooledPrompt] = {}  # by the prompt's index
        self.engines: dict[int, int] = {}  # the data-parallel rank of each prompt, if there are several
        self.done = Future[None]()
        self._processor = processor
        self._ids: range | None = None

    def start(self) -> None:
        if self._ids is None:
            self._ids = self._processor.submit_job(self)

    def cancel(self) -> None:
        """It does nothing to prompts that have ended."""
        self._processor.cancel(self._ids or ())

    def result(self) -> list[PooledOutput]:
        """An interruption, such as Ctrl-C, cancels the job."""
        try:
            self.start()
            self.done.result()
        finally:
            self.cancel()
        return self._outputs()

    async def wait(self) -> list[PooledOutput]:
        """Cancelling this cancels the job."""
        try:
            self.start()
            await asyncio.wrap_future(self.done)
        finally:
            self.cancel()
        return await asyncio.to_thread(self._outputs)

    def add(self, index: int, result: PooledPrompt) -> None:
        self.results[index] = result
        if len(self.results) == len(self.request.prompts):
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                self.done.set_result(None)

    def fail(self, error: MoonletError) -> None:
        with contextlib.suppress(InvalidStateError):
            self.done.set_exception(error)

    def _outputs(self) -> list[PooledOutput]:
        return self.request.finish([self.results[index] for index in range(len(self.results))])


class PoolingProcessor(OutputProcessor):
    """It needs no locks: the thread that pops a prompt from the dictionary reports its end."""

    def __init__(self, engines: int) -> None:
        super().__init__()
        self._engines = engines
        self._prompts: dict[int, tuple[PoolingJob, int]] = {}  # each running prompt's job, and its index there
        self._job_ids = itertools.count(0, 2**32)

    def submit_job(self, job: PoolingJob) -> range:
        request = job.request
        first_id = next(self._job_ids)
        ids = range(first_id, first_id + len(request.prompts))
        self._prompts.update({id: (job, index) for index, id in enumerate(ids)})
        if self.stopped:
            self._fail_jobs(ids, self.stopped)
        elif not ids:
            job.done.set_result(None)
        else:
            # Each part goes to the data-parallel rank that is then the least busy.
            for part in range(min(self._engines, len(ids))):
                share = slice(part, None, self._engines)
                prompts = request.prompts[share]
                self.send(AddPoolingRequest(ids[share], prompts, request.tenant, request.priority, request.cache_salt))
        return ids

    def assign_engine(self, ids: Iterable[int], engine: int) -> None:
        for job, index in filter(None, map(self._prompts.get, ids)):
            job.engines[index] = engine

    def cancel(self, ids: Iterable[int]) -> None:
        running = [id for id in ids if self._prompts.pop(id, None)]
        if running:
            self.send(Abort(running))

    def stop(self, reason: EngineError) -> None:
        super().stop(reason)
        self._fail_jobs(list(self._prompts), self.stopped or reason)

    def deliver(self, outputs: EngineCoreOutputs) -> None:
        super().deliver(outputs)
        for id, data in outputs.pooled.items():
            running = self._prompts.pop(id, None)
            if running:
                job, index = running
                prefilled = outputs.prefilled[id]
                job.add(index, PooledPrompt(data, prefilled.cached_tokens, prefilled.scheduled_at, time.monotonic()))
        for id, cause in outputs.failures.items():
            self._fail_jobs([id], cause)

    def _fail_jobs(self, ids: Iterable[int], error: MoonletError) -> None:
        for id in ids:
            running = self._prompts.pop(id, None)
            if running:
                running[0].fail(error)
