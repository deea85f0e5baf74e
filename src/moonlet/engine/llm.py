"""The Python API."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from moonlet.chat.conversation import Conversation
from moonlet.chat.events import Event, Reply, fold
from moonlet.chat.markup import well_formed
from moonlet.chat.messages import read_messages, read_tools
from moonlet.engine.engine import Engine
from moonlet.sampling import SamplingParams
from moonlet.settings import Dtype, Quantization, Settings

Messages = str | Sequence[Mapping[str, Any]]  # a string is one user message
Tools = Sequence[Mapping[str, Any]]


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
        self._engine = Engine(chosen, trusted=True)

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Answer a conversation. Messages are OpenAI's; media may also be paths, bytes or Pillow images."""
        return fold(
            self.stream(
                messages,
                params,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
            )
        )

    def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Event, None, None]:
        """The events of `chat` as they happen. Closing or dropping the generator cancels the request."""
        conversation = Conversation(
            read_messages([{"role": "user", "content": messages}] if isinstance(messages, str) else messages),
            read_tools(tools),
            template_variables=chat_template_kwargs or {},
            media_options=mm_processor_kwargs or {},
        )
        yield from self._engine.chat(conversation, params or SamplingParams()).events()

    def generate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """Continue text or token ids, with no chat template. Names of control tokens in the text are those tokens."""
        tokens = self._engine.tokenizer.encode(well_formed(prompt)) if isinstance(prompt, str) else list(prompt)
        return fold(self._engine.complete(tokens, params or SamplingParams()).events())

    def close(self) -> None:
        """Stop the engine. Requests that are still running fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
