"""The Python API."""

import gc
import itertools
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, Self, Unpack

from moonlet.common.errors import EngineError, MoonletError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.adapters import NamedAdapter
from moonlet.engine.control import NamedTensors
from moonlet.engine.engine import Engine
from moonlet.engine.request import Request
from moonlet.entrypoints.offline.adapters import LoRARequest, LoRARequests, adapters_for
from moonlet.entrypoints.offline.arguments import settings_of
from moonlet.entrypoints.offline.conversations import ChatOptions, ConversationReader, Messages
from moonlet.entrypoints.offline.outputs import OutputBuilder, RequestOutput
from moonlet.entrypoints.offline.pooling import PoolingMethods
from moonlet.entrypoints.offline.prompts import PromptReader, PromptType, is_token_id
from moonlet.entrypoints.offline.tokenizer import TokenizerLike
from moonlet.entrypoints.offline.window import run_all
from moonlet.inputs.chat.events import Event
from moonlet.loading.progress import shown_progress

Params = SamplingParams | Sequence[SamplingParams] | None  # one for all prompts, or one for each
_Reader = PromptReader | ConversationReader
_Result = RequestOutput | MoonletError


class LoadedModel:
    """A model that is loaded in this process, from a Hub name or a folder.

    `settings` are the engine's `moonlet serve` flags with underscores, such as `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._open_engine: Engine | None = Engine(settings_of({"model": model, **settings}), trusted=True)
        self._ids: Iterator[str] = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: object) -> Self:
        return cls(**vars(engine_args))

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise EngineError("The model has been closed.")
        return self._open_engine

    def get_tokenizer(self) -> TokenizerLike:
        engine = self._engine
        closing = engine.pooling.special_tokens.closing if engine.pooling else ()
        return TokenizerLike(engine.prompter, engine.info.vocabulary, closing)

    def close(self) -> None:
        """Stops the engine and frees its memory. Requests that are still running fail."""
        if self._open_engine:
            self._open_engine.close()
        self._open_engine = None
        gc.collect()  # captured steps and their buffers refer to each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM(LoadedModel, PoolingMethods):
    """`generate` and `chat` take one prompt or a list, and return a list with a `RequestOutput` for each prompt.

    With `return_exceptions`, a prompt that fails has its error in place of its output.
    Calls from several threads are batched together.
    """

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """Continues text or token ids, with no chat template. Names of control tokens in the text are those tokens."""
        reader = PromptReader(self._engine)
        if isinstance(prompts, str | Mapping):
            return self._run_one(reader, prompts, sampling_params, lora_request, return_exceptions)
        items = list(prompts)
        if items and is_token_id(items[0]):
            return self._run_one(reader, items, sampling_params, lora_request, return_exceptions)
        return self._run_list(reader, items, sampling_params, lora_request, bool(use_tqdm), return_exceptions)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers conversations. Messages are OpenAI's, and media may also be paths, bytes, Pillow images or arrays."""
        reader = ConversationReader(self._engine, options)
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], Sequence):
            return self._run_list(reader, messages, sampling_params, lora_request, bool(use_tqdm), return_exceptions)
        return self._run_one(reader, messages, sampling_params, lora_request, return_exceptions)

    def stream(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Event, None, None]:
        """Yields the events of one `chat` as they happen. Closing or dropping the generator cancels the request."""
        params = sampling_params or SamplingParams()
        if params.n > 1:
            raise RequestError("a stream has one reply", "n")
        request = ConversationReader(self._engine, options).request(messages, params)
        [adapter] = adapters_for(self._engine, lora_request, 1)
        yield from self._engine.replies([self._engine.adapters.apply(request, adapter)]).events()

    def get_default_sampling_params(self) -> SamplingParams:
        """The fields that are None take the checkpoint's defaults when a request is made."""
        return SamplingParams()

    def reset_prefix_cache(self) -> bool:
        """Later requests find nothing in the cache in memory. As in vLLM, it returns whether that worked."""
        self._engine.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Gives back the memory of the weights and the cache until `wake_up`. Requests wait meanwhile."""
        self._engine.control.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """`tags` may name only "weights" or "kv_cache". Requests run again once both are back."""
        self._engine.control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.control.is_sleeping

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors, weight_version: str | None = None) -> None:
        """Takes a folder with all the weights, or some tensors by name. If it raises, the old weights stay."""
        if isinstance(weights, str | os.PathLike):
            self._engine.control.update_from_folder(os.fspath(weights), weight_version)
        else:
            self._engine.control.update_from_tensors(weights, weight_version)

    def get_weight_version(self) -> str:
        return self._engine.control.weight_version

    def _run_one(
        self, reader: _Reader, prompt: Any, params: Params, loras: LoRARequests, return_exceptions: bool
    ) -> list[Any]:
        """A single prompt has no progress bar, and its error has no index."""
        [(_, result)] = self._results(reader, [prompt], _for_each(params, 1), adapters_for(self._engine, loras, 1))
        if isinstance(result, MoonletError) and (self._engine.stopped or not return_exceptions):
            raise result
        return [result]

    def _run_list(
        self,
        reader: _Reader,
        prompts: Sequence[Any],
        params: Params,
        loras: LoRARequests,
        show_progress: bool,
        return_exceptions: bool,
    ) -> list[Any]:
        all_params = _for_each(params, len(prompts))
        adapters = adapters_for(self._engine, loras, len(prompts))
        if not return_exceptions:
            self._check_ahead(reader, prompts, all_params)
        results: dict[int, _Result] = {}
        progress = shown_progress("Prompts", "{:,}".format) if show_progress else nullcontext(lambda done, total: None)
        with progress as report, closing(self._results(reader, prompts, all_params, adapters)) as stream:
            for number, result in stream:
                if isinstance(result, MoonletError) and (self._engine.stopped or not return_exceptions):
                    raise _with_index(result, reader, number)
                results[number] = result
                report(len(results), len(prompts))
        return [results[number] for number in range(len(prompts))]

    def _check_ahead(self, reader: _Reader, prompts: Sequence[Any], params: Sequence[SamplingParams]) -> None:
        """A fault far down the list must not come out hours from now.

        The first prompts are about to be read anyway, and media would cost too much to read twice.
        """
        for number in range(2 * self._engine.settings.all_seqs, len(prompts)):
            try:
                if not reader.has_media(prompts[number]):
                    reader.request(prompts[number], params[number])
            except RequestError as error:
                raise _with_index(error, reader, number) from None

    def _results(
        self,
        reader: _Reader,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams],
        adapters: Sequence[NamedAdapter | None],
    ) -> Generator[tuple[int, _Result], None, None]:
        """Yields each prompt's number and result, in the order in which they end."""
        engine = self._engine
        request_ids = [next(self._ids) for _ in prompts]

        def prepare(number: int) -> Request:
            return engine.adapters.apply(reader.request(prompts[number], params[number]), adapters[number])

        outcomes = run_all(engine, len(prompts), prepare)
        with closing(outcomes):
            for number, outcome in outcomes:
                if isinstance(outcome, MoonletError):
                    yield number, outcome
                    continue
                request, completions = outcome
                text = reader.text(prompts[number], request)
                builder = OutputBuilder(request_ids[number], text, request.params, engine.tokenizer)
                for index, events in enumerate(completions):
                    builder.add(request, index, events)
                yield number, builder.cumulative()


def _with_index(error: MoonletError, reader: _Reader, number: int) -> MoonletError:
    return RequestError(str(error), f"{reader.field}[{number}]") if isinstance(error, RequestError) else error


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be moonlet's SamplingParams, or a list of them")
    if len(params) != count:
        raise RequestError(f"has {len(params)} entries for {count} prompts", "sampling_params")
    return params
