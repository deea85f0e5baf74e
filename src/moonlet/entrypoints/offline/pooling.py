"""Embeddings, scores and classes for the Python API, with vLLM's methods and results."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Generic, TypedDict, TypeVar, Unpack

import torch

from moonlet.common.errors import RequestError
from moonlet.common.pooling import PooledOutput, PoolingParams, PoolingTask
from moonlet.engine.engine import Engine
from moonlet.engine.pooling.intake import PoolingInput
from moonlet.engine.pooling.jobs import PoolingJob
from moonlet.engine.pooling.pairs import read_pairs
from moonlet.engine.pooling.prompts import Content, Pair
from moonlet.entrypoints.offline.prompts import PromptReader, checked_salt, is_token_id, with_readable_source
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import read_messages
from moonlet.loading.progress import shown_progress

T = TypeVar("T")

_TEXTS_IN_A_JOB = 256
_MEDIA_INPUTS_IN_A_JOB = 8  # Decoded media are large, so only two jobs of them are held at a time.
_TOKENIZATION_OPTIONS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


@dataclass
class PoolingOutput:
    data: torch.Tensor


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True

    @classmethod
    def of(cls, request_id: str, outputs: T, pooled: PooledOutput) -> "PoolingRequestOutput[T]":
        return cls(request_id, outputs, pooled.token_ids, pooled.cached_tokens)


class PoolingOptions(TypedDict, total=False):
    pooling_params: PoolingParams | Sequence[PoolingParams] | None  # one for all inputs, or one for each
    truncate_prompt_tokens: int | None
    tokenization_kwargs: Mapping[str, Any] | None  # the newer place in vLLM for that option
    use_tqdm: object
    lora_request: None


class PoolingMethods:
    """The part of `LLM` for pooling models. Each method takes one input or a list, and returns a list."""

    _ids: Iterator[str]

    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    def embed(self, prompts: Any, **options: Unpack[PoolingOptions]) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An input is a text, token ids, a prompt as `generate` takes it, or a list of messages."""
        pooled = self._pool(_listed(prompts), "embed", options)
        return [PoolingRequestOutput.of(next(self._ids), EmbeddingOutput(each.data.tolist()), each) for each in pooled]

    def classify(
        self, prompts: Any, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        pooled = self._pool(_listed(prompts), "classify", options)
        return [
            PoolingRequestOutput.of(next(self._ids), ClassificationOutput(each.data.tolist()), each) for each in pooled
        ]

    def score(
        self, queries: Any, documents: Any, /, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query is scored against every document, and several against the documents in order."""
        pooled = self._pool(read_pairs(queries, documents, "queries", "documents"), "score", options)
        return [PoolingRequestOutput.of(next(self._ids), ScoringOutput(each.data.item()), each) for each in pooled]

    def encode(
        self, prompts: Any, *, pooling_task: PoolingTask | None = None, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Returns tensors. Without a task, the model does the one that it was made for."""
        params = options.get("pooling_params")
        asked = pooling_task or (params.task if isinstance(params, PoolingParams) else None)
        pooled = self._pool(_listed(prompts), asked or own_task(self._engine), options)
        return [
            PoolingRequestOutput.of(next(self._ids), PoolingOutput(torch.tensor(each.data)), each) for each in pooled
        ]

    def _pool(self, inputs: Sequence[Any], task: PoolingTask, options: PoolingOptions) -> list[PooledOutput]:
        engine = self._engine
        params = _for_each(task, options, len(inputs))
        engine.require(task)
        jobs: Iterable[PoolingJob] = _jobs(engine, inputs, params)
        if not any(map(_has_media, inputs)):
            jobs = list(jobs)  # A fault far down the list must not come out hours from now.

        outputs: list[PooledOutput] = []
        running: deque[PoolingJob] = deque()
        shows_progress = options.get("use_tqdm", True) and len(inputs) > 1
        progress = shown_progress("Inputs", "{:,}".format) if shows_progress else nullcontext(lambda done, total: None)
        try:
            with progress as report:
                for job in jobs:
                    running.append(job)
                    job.start()
                    if len(running) > 1:  # The engine works on the next job while this one's outputs are made.
                        outputs += running.popleft().result()
                        report(len(outputs), len(inputs))
                if running:
                    outputs += running.popleft().result()
        finally:
            for job in running:
                job.cancel()
        return outputs


def own_task(engine: Engine) -> PoolingTask:
    return engine.pooling.spec.task if engine.pooling else "embed"


def pooling_job(engine: Engine, inputs: Sequence[Any], params: PoolingParams, first: int = 0) -> PoolingJob:
    """`first` is the place of these inputs in the caller's list."""
    name = "documents" if params.task == "score" else "prompts"
    read = []
    for index, given in enumerate(inputs, first):
        try:
            read.append(_read(engine, given, params))
        except RequestError as error:
            raise RequestError(str(error), f"{name}[{index}]") from None
    params = replace(params, cache_salt=checked_salt(params.cache_salt))
    return engine.pool(read, params, field=lambda index: f"{name}[{first + index}]")


def _jobs(engine: Engine, inputs: Sequence[Any], params: Sequence[PoolingParams]) -> Iterator[PoolingJob]:
    """Neighbours with the same parameters share a job."""

    def kind(index: int) -> tuple[PoolingParams, bool]:
        salt = inputs[index].get("cache_salt") if isinstance(inputs[index], Mapping) else None
        return params[index] if salt is None else replace(params[index], cache_salt=salt), _has_media(inputs[index])

    for (shared, has_media), group in groupby(range(len(inputs)), kind):
        indices = list(group)
        size = _MEDIA_INPUTS_IN_A_JOB if has_media else _TEXTS_IN_A_JOB
        for first in indices[::size]:
            yield pooling_job(engine, inputs[first : min(first + size, indices[-1] + 1)], shared, first)


def _for_each(task: PoolingTask, options: PoolingOptions, count: int) -> list[PoolingParams]:
    unknown = options.keys() - PoolingOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; other options go in PoolingParams")
    if options.get("lora_request") is not None:
        raise RequestError("pooling models take no adapters; merge it into the checkpoint", "lora_request")
    changes = dict(options.get("tokenization_kwargs") or {})
    unsupported = changes.keys() - set(_TOKENIZATION_OPTIONS)
    if unsupported:
        raise RequestError(
            f"has {min(unsupported)}, and takes {', '.join(_TOKENIZATION_OPTIONS)}", "tokenization_kwargs"
        )
    if options.get("truncate_prompt_tokens") is not None:
        changes["truncate_prompt_tokens"] = options["truncate_prompt_tokens"]

    def completed(params: object) -> PoolingParams:
        if not isinstance(params, PoolingParams):
            raise TypeError("pooling_params must be moonlet's PoolingParams, or a list of them")
        if params.task not in (None, task):
            raise RequestError(f"is {params.task}, and this call does {task}", "pooling_params.task")
        return replace(params, task=task, **changes)

    given = options.get("pooling_params") or PoolingParams()
    if not isinstance(given, Sequence):
        return [completed(given)] * count
    if len(given) != count:
        raise RequestError(f"has {len(given)} entries for {count} inputs", "pooling_params")
    return list(map(completed, given))


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = list(prompts)
    return [items] if items and (is_token_id(items[0]) or _is_messages(items)) else items


def _is_messages(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping) and "role" in given[0]


def _has_media(given: Any) -> bool:
    if isinstance(given, Pair):
        return not all(isinstance(content, str) for content in given)
    if _is_messages(given):
        return not all(isinstance(message, Mapping) and isinstance(message.get("content"), str) for message in given)
    return isinstance(given, Mapping) and bool(given.get("multi_modal_data"))


def _read(engine: Engine, given: Any, params: PoolingParams) -> PoolingInput:
    """A prompt in a dictionary is taken as it is written, since its author has applied the template."""
    assert engine.pooling
    if isinstance(given, str):
        return given
    if isinstance(given, Pair):
        return Pair(*map(_readable, given))
    if _is_messages(given):
        messages = [replace(message, content=_readable(message.content)) for message in read_messages(given)]
        return Conversation(messages, add_generation_prompt=engine.pooling.spec.add_generation_prompt)
    return PromptReader(engine).prompt(given, params.add_special_tokens is not False)


def _readable(content: Content) -> Content:
    if isinstance(content, str):
        return content
    return [part if isinstance(part, str) else with_readable_source(part) for part in content]
