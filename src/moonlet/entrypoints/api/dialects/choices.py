"""The envelope of OpenAI's chat and plain completions: numbered choices, and usage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from moonlet.entrypoints.api.dialects.fields import OpenAiRequest, prompt_logprobs, usage_of
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json, event
from moonlet.inputs.chat.events import Event, Finish, Start, Token, Usage
from moonlet.inputs.chat.tokenizer import Tokenizer


class Choices(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, request: OpenAiRequest, tokenizer: Tokenizer, head: Json) -> None:
        self._request, self.tokenizer, self.head = request, tokenizer, head
        self._usages: dict[int, Usage] = {}

    @abstractmethod
    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        """The bodies of the chunks for one step, each with its one choice."""

    @abstractmethod
    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        """The choices of an unstreamed reply, and whatever stands beside them."""

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        self._count(index, events)
        options = self._request.stream_options
        usage = {"usage": self._usage()} if options.include_usage and options.continuous_usage_stats else {}
        for chunk in self.chunks(index, events):
            yield event(self.head | {"object": self.chunk_object} | chunk | usage)

    def end(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield event(error.openai())
        elif self._request.stream_options.include_usage:
            yield event(self.head | {"object": self.chunk_object, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json:
        for index, events in enumerate(replies):
            self._count(index, events[-1:])
        return self.head | {"object": self.whole_object} | self.body(replies) | {"usage": self._usage()}

    def choice(self, index: int, events: Sequence[Event]) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if self._request.return_token_ids:
            choice["token_ids"] = [each.id for each in events if isinstance(each, Token)]
        if events and isinstance(finish := events[-1], Finish):
            choice |= {"finish_reason": finish.reason, "stop_reason": finish.stop_reason}
        return choice

    def about_prompt(self, events: Sequence[Event]) -> Json:
        request, fields = self._request, dict[str, object]()
        if isinstance(start := events[0], Start):
            if request.return_token_ids:
                fields["prompt_token_ids"] = start.prompt_token_ids
            if request.return_prompt_text:
                fields["prompt_text"] = self.tokenizer.decode(start.prompt_token_ids)
            if request.prompt_logprobs is not None:
                fields["prompt_logprobs"] = prompt_logprobs(
                    self.tokenizer, start.prompt_token_ids, start.prompt_logprobs
                )
        return fields

    def _count(self, index: int, events: Sequence[Event]) -> None:
        for each in events:
            if isinstance(each, Start):
                self._usages[index] = Usage(len(each.prompt_token_ids), 0, each.cached_tokens, 0)
            elif isinstance(each, Token):
                usage = self._usages[index]
                self._usages[index] = replace(usage, completion_tokens=usage.completion_tokens + 1)
            elif isinstance(each, Finish):
                self._usages[index] = each.usage

    def _usage(self) -> Json:
        usages = [self._usages.get(index, Usage(0, 0, 0, 0)) for index in range(max(self._usages) + 1)]
        return usage_of(usages, self._request.n)
