"""vLLM's interface for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from moonlet.common.errors import RequestError
from moonlet.common.pooling import PoolingParams
from moonlet.common.sampling import RequestOutputKind, SamplingParams
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.entrypoints.offline.adapters import LoRARequest, adapters_for
from moonlet.entrypoints.offline.llm import LoadedModel
from moonlet.entrypoints.offline.outputs import OutputBuilder, RequestOutput
from moonlet.entrypoints.offline.pooling import PoolingOutput, PoolingRequestOutput, own_task, pooling_job
from moonlet.entrypoints.offline.prompts import PromptReader, PromptType, prompt_text
from moonlet.inputs.chat.events import Event

# A request with the steps that have become ready. Each step is a completion's index and its events.
_Arrival = tuple[Request, Sequence[tuple[int, list[Event]]]]


class AsyncLLM(LoadedModel):
    """Requests that overlap in time are batched."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # There is one thread, because requests often share a Pillow image, and two threads cannot load it at once.
        self._preparing = ThreadPoolExecutor(1, "moonlet-prepare")

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. Closing the generator cancels the request."""
        params = replace(sampling_params or SamplingParams())
        if request_id is None:
            request_id = f"unnamed-{next(self._ids)}"
        if request_id in self._tasks:
            raise RequestError(f"{request_id!r} is still running", "request_id")
        builder = OutputBuilder(request_id, prompt_text(prompt), params, self._engine.tokenizer)
        take_output = builder.delta if params.output_kind is RequestOutputKind.DELTA else builder.cumulative
        arrivals: asyncio.Queue[_Arrival | None] = asyncio.Queue()

        def on_end(task: object) -> None:
            del self._tasks[request_id]
            arrivals.put_nowait(None)

        # The request runs in a task of its own, so that `abort` can cancel it while the caller is not iterating.
        task = asyncio.create_task(self._run(partial(self._prepare, prompt, params, lora_request), arrivals))
        self._tasks[request_id] = task
        task.add_done_callback(on_end)
        try:
            while (arrival := await arrivals.get()) is not None:
                request, steps = arrival
                for index, events in steps:
                    builder.add(request, index, events)
                if steps and not builder.finished and params.output_kind is not RequestOutputKind.FINAL_ONLY:
                    yield take_output()
            if task.cancelled():
                builder.abort()
            else:
                task.result()  # raises the request's error
            yield take_output()
        finally:
            if task.cancel():
                await asyncio.wait([task])  # so that the id is free again

    async def encode(
        self, prompt: Any, pooling_params: PoolingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one output of a pooling model. Cancelling the task that waits for it cancels the request."""
        engine = self._engine
        params = pooling_params or PoolingParams()
        params = replace(params, task=params.task or own_task(engine))
        engine.require(params.task or "embed")
        job = await asyncio.get_running_loop().run_in_executor(self._preparing, pooling_job, engine, [prompt], params)
        [pooled] = await job.wait()
        yield PoolingRequestOutput.of(request_id or next(self._ids), PoolingOutput(torch.tensor(pooled.data)), pooled)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The last output of each request has the `finish_reason` "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if each in self._tasks:
                self._tasks[each].cancel()

    def shutdown(self) -> None:
        self.close()

    async def _run(self, prepare: Callable[[], Replies], arrivals: asyncio.Queue[_Arrival | None]) -> None:
        replies = await asyncio.get_running_loop().run_in_executor(self._preparing, prepare)
        async with aclosing(replies.steps()) as stream:
            async for steps in stream:
                arrivals.put_nowait((replies.requests[0], steps))

    def _prepare(self, prompt: PromptType, params: SamplingParams, lora_request: LoRARequest | None) -> Replies:
        engine = self._engine
        [adapter] = adapters_for(engine, lora_request, 1)
        return engine.replies([engine.adapters.apply(PromptReader(engine).request(prompt, params), adapter)])


AsyncLLMEngine = AsyncLLM
