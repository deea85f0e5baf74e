"""The Python API."""

import gc
import itertools
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, Self, Unpack

from moonlet.common.errors import EngineError, MoonletError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.entrypoints.offline.arguments import settings_of
from moonlet.entrypoints.offline.outputs import RequestOutput, finished_output
from moonlet.entrypoints.offline.prompts import ChatOptions, Chats, Completions, Messages, PromptType
from moonlet.entrypoints.offline.tokenizer import TokenizerLike
from moonlet.entrypoints.offline.window import run_all
from moonlet.inputs.chat.events import Event
from moonlet.loading.progress import shown_progress

Params = SamplingParams | Sequence[SamplingParams] | None  # for all prompts, or for each


class LoadedModel:
    """A model loaded in this process, from a Hub name or a folder.

    `settings` are the engine's `moonlet serve` flags with underscores, such as `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._open: Engine | None = Engine(settings_of({"model": model, **settings}), trusted=True)
        self._ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: object) -> Self:
        return cls(**vars(engine_args))

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise EngineError("The model has been closed.")
        return self._open

    def get_tokenizer(self) -> TokenizerLike:
        return TokenizerLike(self._engine.prompter, self._engine.info.vocabulary)

    def close(self) -> None:
        """Stop the engine and let go of its memory. Requests that are still running fail."""
        if self._open:
            self._open.close()
        self._open = None
        gc.collect()  # captured steps and their buffers refer to each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM(LoadedModel):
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
        lora_request: None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Continue text or token ids, with no chat template. Names of control tokens in the text are those tokens."""
        refuse_lora(lora_request)
        reader = Completions(self._engine)
        given: Any = prompts
        if not isinstance(given, str | Mapping):
            given = list(given)
            if not given or isinstance(given[0], Mapping | Sequence) or getattr(given[0], "shape", None):
                return self._many(reader, given, sampling_params, use_tqdm, return_exceptions)
        return self._one(reader, given, sampling_params, return_exceptions)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: object = True,
        lora_request: None = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[Any]:
        """Answer conversations. Messages are OpenAI's; media may also be paths, bytes, Pillow images or arrays."""
        refuse_lora(lora_request)
        reader = Chats(self._engine, options)
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], Sequence):
            return self._many(reader, messages, sampling_params, use_tqdm, return_exceptions)
        return self._one(reader, messages, sampling_params, return_exceptions)

    def stream(
        self, messages: Messages, sampling_params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Event, None, None]:
        """The events of `chat` as they happen. Closing or dropping the generator cancels the request."""
        if sampling_params and sampling_params.n > 1:
            raise RequestError("a stream has one reply", "n")
        request = Chats(self._engine, options).request(messages, sampling_params or SamplingParams())
        yield from self._engine.replies([request]).events()

    def get_default_sampling_params(self) -> SamplingParams:
        """Fields that are None take the checkpoint's advice."""
        return SamplingParams()

    def _one(
        self, reader: Completions | Chats, prompt: Any, params: Params, lenient: bool
    ) -> list[RequestOutput | MoonletError]:
        [(_, output)] = self._outputs(reader, [prompt], _for_each(params, 1))
        if isinstance(output, MoonletError) and (not lenient or self._engine.stopped):
            raise output
        return [output]

    def _many(
        self, reader: Completions | Chats, prompts: Sequence[Any], params: Params, bar: object, lenient: bool
    ) -> list[RequestOutput | MoonletError]:
        def placed(error: MoonletError, number: int) -> MoonletError:
            return RequestError(str(error), f"{reader.field}[{number}]") if isinstance(error, RequestError) else error

        each = _for_each(params, len(prompts))
        # A fault far down the list must not come out hours from now. Media would be too dear to read twice.
        for number in range(len(prompts) if lenient else 2 * self._engine.settings.all_seqs, len(prompts)):
            try:
                if not reader.has_media(prompts[number]):
                    reader.request(prompts[number], each[number])
            except RequestError as error:
                raise placed(error, number) from None

        results: dict[int, RequestOutput | MoonletError] = {}
        progress = shown_progress("Prompts", "{:,}".format) if bar else nullcontext(lambda done, total: None)
        with progress as report, closing(self._outputs(reader, prompts, each)) as outputs:
            for number, output in outputs:
                if isinstance(output, MoonletError) and (not lenient or self._engine.stopped):
                    raise placed(output, number)
                results[number] = output
                report(len(results), len(prompts))
        return [results[number] for number in range(len(prompts))]

    def _outputs(
        self, reader: Completions | Chats, prompts: Sequence[Any], params: Sequence[SamplingParams]
    ) -> Generator[tuple[int, RequestOutput | MoonletError], None, None]:
        engine, ids = self._engine, [next(self._ids) for _ in prompts]
        with closing(run_all(engine, len(prompts), lambda n: reader.request(prompts[n], params[n]))) as outcomes:
            for number, outcome in outcomes:
                if isinstance(outcome, MoonletError):
                    yield number, outcome
                else:
                    text = reader.text(prompts[number], outcome[0])
                    yield number, finished_output(ids[number], text, *outcome, engine.tokenizer)


def refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("adapters are not supported; merge one into the checkpoint", "lora_request")


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be moonlet's SamplingParams, or a list of them")
    if len(params) != count:
        raise RequestError(f"has {len(params)} entries for {count} prompts", "sampling_params")
    return params
