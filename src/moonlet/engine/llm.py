"""The Python API."""

import gc
import operator
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from moonlet.chat.conversation import Conversation
from moonlet.chat.events import Event, Reply, fold
from moonlet.chat.messages import read_messages, read_tool_choice, read_tools
from moonlet.engine.engine import Engine
from moonlet.errors import EngineError
from moonlet.prompt import Prompt
from moonlet.sampling import SamplingParams
from moonlet.settings import Dtype, Quantization, Settings

Messages = str | Sequence[Mapping[str, Any]]  # a string is one user message


class ChatOptions(TypedDict, total=False):
    """The first four are as in the HTTP API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]
    voice: str  # also speak the answer, in this voice


class LLM:
    """A model loaded in this process, from a Hub name or a folder.

    `settings` are the engine's `moonlet serve` flags with underscores, such as `max_model_len=4096`.
    Calls from several threads are batched together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: Dtype = "auto",
        quantization: Quantization | None = None,
        **settings: Any,
    ) -> None:
        chosen = Settings(model=os.fspath(model), dtype=dtype, quantization=quantization, **settings)
        self._open: Engine | None = Engine(chosen, trusted=True)

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise EngineError("The model has been closed.")
        return self._open

    def chat(self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]) -> Reply:
        """Answer a conversation. Messages are OpenAI's; media may also be paths, bytes or Pillow images."""
        return fold(self.stream(messages, params, **options))

    def stream(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Event, None, None]:
        """The events of `chat` as they happen. Closing or dropping the generator cancels the request."""
        if unknown := options.keys() - ChatOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; sampling options go in SamplingParams")
        conversation = Conversation(
            read_messages([{"role": "user", "content": messages}] if isinstance(messages, str) else messages),
            read_tools(options.get("tools")),
            *read_tool_choice(options.get("tool_choice")),
            template_variables=options.get("chat_template_kwargs") or {},
            media_options=options.get("mm_processor_kwargs") or {},
            voice=options.get("voice"),
        )
        yield from self._events(conversation, params)

    def generate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """Continue text or token ids, with no chat template. Names of control tokens in the text are those tokens."""
        tokens = (
            self._engine.prompter.encode_plain(prompt) if isinstance(prompt, str) else [*map(operator.index, prompt)]
        )
        return fold(self._events(Prompt(tokens), params))

    def _events(self, asked: Conversation | Prompt, params: SamplingParams | None) -> Generator[Event, None, None]:
        return self._engine.replies([self._engine.request(asked, params or SamplingParams())]).events()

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
