"""vLLM's interface for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.common.sampling import RequestOutputKind, SamplingParams
from moonlet.engine.replies import Replies
from moonlet.entrypoints.offline.llm import LoadedModel, refuse_lora
from moonlet.entrypoints.offline.outputs import CompletionOutput, RequestOutput, positions, prompt_positions
from moonlet.entrypoints.offline.prompts import Completions, PromptType, prompt_fields
from moonlet.inputs.chat.events import Event, Finish, Start, Text, Token
from moonlet.inputs.chat.tokenizer import Tokenizer

_Steps = Sequence[tuple[int, list[Event]]]


class AsyncLLM(LoadedModel):
    """Requests that overlap in time are batched."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # One thread, since requests often share a Pillow image, and two threads cannot load it at once.
        self._preparing = ThreadPoolExecutor(1, "moonlet-prepare")

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` says. Closing the generator cancels the request."""
        refuse_lora(lora_request)
        engine, params = self._engine, replace(sampling_params or SamplingParams())
        if (id := f"unnamed-{next(self._ids)}" if request_id is None else request_id) in self._tasks:
            raise RequestError(f"{id!r} is still running", "request_id")
        reader, arrived = Completions(engine), asyncio.Queue[_Steps | None]()
        transcript = _Transcript(id, prompt_fields(prompt).get("prompt"), params, engine.tokenizer)

        def prepare() -> Replies:
            return engine.replies([reader.request(prompt, params)])

        async def run() -> None:
            replies = await asyncio.get_running_loop().run_in_executor(self._preparing, prepare)
            async with aclosing(replies.steps()) as steps:
                async for ready in steps:
                    arrived.put_nowait(ready)

        def ended(task: object) -> None:
            del self._tasks[id]
            arrived.put_nowait(None)

        self._tasks[id] = task = asyncio.create_task(run())
        task.add_done_callback(ended)
        try:
            while (ready := await arrived.get()) is not None:
                transcript.add(ready)
                if ready and not transcript.finished and params.output_kind is not RequestOutputKind.FINAL_ONLY:
                    yield transcript.output()
            if task.cancelled():
                transcript.abort()
            else:
                task.result()
            yield transcript.output()
        finally:
            if task.cancel():
                await asyncio.wait([task])  # so that the id is free again

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their last outputs have the `finish_reason` "abort"."""
        for id in [request_id] if isinstance(request_id, str) else request_id:
            if task := self._tasks.get(id):
                task.cancel()

    def shutdown(self) -> None:
        self.close()


AsyncLLMEngine = AsyncLLM


class _Transcript:
    """A request's events, added up to outputs."""

    def __init__(self, id: str, prompt: str | None, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._params, self._tokenizer, scored = params, tokenizer, params.logprobs is not None
        replies = [CompletionOutput(n, "", [], 0 if scored else None, [] if scored else None) for n in range(params.n)]
        self._whole = RequestOutput(id, prompt, [], None, replies)
        self._changed: set[int] = set()

    @property
    def finished(self) -> bool:
        return all(reply.finished() for reply in self._whole.outputs)

    def add(self, steps: _Steps) -> None:
        for index, events in steps:
            self._changed.add(index)
            for event in events:
                self._add(self._whole.outputs[index], event)

    def abort(self) -> None:
        for reply in self._whole.outputs:
            if not reply.finished():
                reply.finish_reason = "abort"
                self._changed.add(reply.index)

    def output(self) -> RequestOutput:
        whole, delta = self._whole, self._params.output_kind is RequestOutputKind.DELTA
        replies = [
            replace(reply, token_ids=[*reply.token_ids], logprobs=None if reply.logprobs is None else [*reply.logprobs])
            for reply in whole.outputs
            if reply.index in self._changed or not delta
        ]
        output = replace(whole, outputs=replies, finished=self.finished)
        if delta:
            self._changed, whole.prompt_logprobs = set(), None
            for reply in whole.outputs:
                reply.text, reply.token_ids, reply.logprobs = "", [], None if reply.logprobs is None else []
        return output

    def _add(self, reply: CompletionOutput, event: Event) -> None:
        whole = self._whole
        match event:
            case Start(tokens, cached, scores) if not whole.prompt_token_ids:
                whole.prompt_token_ids, whole.num_cached_tokens = list(tokens), cached
                whole.prompt_logprobs = prompt_positions(tokens, scores, self._params, self._tokenizer)
            case Token(id, score):
                reply.token_ids.append(id)
                if score and reply.logprobs is not None:
                    reply.logprobs += positions([id], [score], self._tokenizer)
                    reply.cumulative_logprob = (reply.cumulative_logprob or 0) + score.value
            case Text(text) if self._params.detokenize:
                reply.text += text
            case Finish(reason, stop_reason):
                reply.finish_reason, reply.stop_reason = reason, stop_reason
