"""The envelope that chat completions and completions share: numbered choices, and usage."""

import base64
import io
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moonlet.entrypoints.api.dialects.fields import OpenAiRequest
from moonlet.entrypoints.api.dialects.logprobs import LogprobWriter
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json, event, keep_alive_comment, to_json
from moonlet.inputs.chat.events import Event, Finish, Reasoning, Start, Text, Token, Usage
from moonlet.inputs.chat.tokenizer import Tokenizer


class ChoicesTranslator(ABC):
    """Reply number `index` is choice number `index`. Each prompt has `n` consecutive replies."""

    whole_object: str
    chunk_object: str

    def __init__(self, request: OpenAiRequest, tokenizer: Tokenizer, head: Json, num_prompts: int = 1) -> None:
        self._request = request
        self._head = head
        self.tokenizer = tokenizer
        self.logprobs = LogprobWriter(tokenizer, request.return_tokens_as_token_ids)
        self.num_choices = num_prompts * request.n
        self._usages: dict[int, Usage] = {}  # They count a reply's own tokens only once it has finished.
        self._num_tokens: dict[int, int] = {}
        self._finished: set[int] = set()
        # Most steps are one token of prose. This has their events, cut where the text goes, by reply and kind of text.
        self._templates: dict[tuple[int, type], list[str]] = {}

    @abstractmethod
    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        """The bodies of the chunks for one step of one reply."""

    @abstractmethod
    def empty_chunks(self, index: int) -> Iterator[Json]:
        """The bodies of chunks that add nothing to a reply."""

    @abstractmethod
    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        """The choices of an unstreamed reply, and the fields that stand beside them."""

    @property
    @abstractmethod
    def writes_bare_text(self) -> bool:
        """Whether the chunks for a token of prose depend on nothing but its text, as far as this route's options go."""

    def step(self, index: int, events: Sequence[Event]) -> list[str]:
        if len(events) == 2:
            token, piece = events
            # The first step of a reply has its `Start`, and makes its templates.
            template = self._templates.get((index, type(piece)))
            if template and type(token) is Token:
                self._num_tokens[index] += 1
                return [encode_basestring_ascii(piece.text).join(template)]  # type: ignore[union-attr]
        self._count(index, events)
        frames = [self._frame(chunk) for chunk in self.chunks(index, events)]
        if isinstance(events[0], Start) and index not in self._finished:
            self._make_templates(index)
        return frames

    def keep_alive(self) -> str:
        """The chunk has a choice, because many clients read `choices[0]` of every chunk."""
        unfinished = [index for index in range(self.num_choices) if index not in self._finished]
        # Clients look for the fields about the prompt in the first chunk, so no chunk may come before those.
        awaits_prompt = not self._usages and self._reports_prompt
        if awaits_prompt or not unfinished:
            return keep_alive_comment()
        return "".join(self._frame(chunk) for chunk in self.empty_chunks(unfinished[0]))

    def end(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield event(error.openai())
        elif self._request.stream_options.include_usage:
            yield self._frame({"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json:
        for index, events in enumerate(replies):
            self._count(index, events[-1:])
        return {**self._head, "object": self.whole_object, **self.body(replies), "usage": self._usage()}

    def choice(self, index: int, events: Sequence[Event]) -> Json:
        """The fields of a choice that both routes have."""
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if self._request.return_token_ids:
            choice["token_ids"] = [each.id for each in events if isinstance(each, Token)]
        if events and isinstance(finish := events[-1], Finish):
            choice["finish_reason"] = finish.reason
            choice["stop_reason"] = finish.stop_reason
            if self._request.with_weight_versions:
                choice["weight_versions"] = list(map(asdict, finish.weight_versions))
            if finish.routed_experts is not None:
                first = min(self._request.routed_experts_prompt_start, finish.usage.prompt_tokens)
                choice["routed_experts"] = _npy_in_base64(finish.routed_experts[first:])
        return choice

    def prompt_fields(self, events: Sequence[Event]) -> Json:
        """What the request wants to know about its prompt, if these are a reply's first events."""
        fields: Json = {}
        if not events or not isinstance(start := events[0], Start):
            return fields
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = start.prompt_token_ids
        if self._request.return_prompt_text:
            fields["prompt_text"] = self.tokenizer.decode(start.prompt_token_ids)
        if self._request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.logprobs.of_prompt(start.prompt_token_ids, start.prompt_logprobs)
        return fields

    @property
    def _reports_prompt(self) -> bool:
        request = self._request
        return request.return_token_ids or request.return_prompt_text or request.prompt_logprobs is not None

    def _frame(self, chunk: Json) -> str:
        data = {**self._head, "object": self.chunk_object, **chunk}
        options = self._request.stream_options
        if options.include_usage and options.continuous_usage_stats:
            data["usage"] = self._usage()
        return event(data)

    def _make_templates(self, index: int) -> None:
        options = self._request.stream_options
        reports_usage = options.include_usage and options.continuous_usage_stats
        if reports_usage or self._request.return_token_ids or not self.writes_bare_text:
            return
        mark = uuid.uuid4().hex  # The head holds the client's own id, which must not be taken for it.
        for kind in Text, Reasoning:
            frames = "".join(self._frame(chunk) for chunk in self.chunks(index, [Token(0, None), kind(mark)]))
            self._templates[index, kind] = frames.split(to_json(mark))

    def _count(self, index: int, events: Sequence[Event]) -> None:
        for each in events:
            if isinstance(each, Start):
                self._usages[index] = Usage(len(each.prompt_token_ids), 0, each.cached_tokens, 0)
                self._num_tokens[index] = 0
            elif isinstance(each, Token):
                self._num_tokens[index] += 1
            elif isinstance(each, Finish):
                self._usages[index] = each.usage
                self._num_tokens[index] = each.usage.completion_tokens
                self._finished.add(index)

    def _usage(self) -> Json:
        """A prompt is counted once, with the first of its replies."""
        replies = self._usages.values()
        prompts = [usage for index, usage in self._usages.items() if index % self._request.n == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(self._num_tokens.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in replies)},
        }


def _npy_in_base64(values: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, values)
    return base64.b64encode(file.getvalue()).decode()
