"""Writes a reply as a message of Anthropic's Messages API, or as its events."""

import json
from collections.abc import Iterator

from moonlet.entrypoints.api.dialects.blocks import BlockTranslator, ReplyBlock
from moonlet.entrypoints.api.dialects.replay import pack_reasoning
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Finish, Start, Usage

_NO_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class MessageTranslator(BlockTranslator):
    def __init__(
        self,
        *,
        id: str,
        model: str,
        max_tokens: int | None,
        context_length: int,
        include_reasoning: bool,
        hide_thinking: bool,
    ) -> None:
        """With `hide_thinking`, a thinking block has no text. Its signature carries the text to the next turn."""
        super().__init__(include_reasoning)
        self._head: Json = {"id": id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._context_length = context_length
        self._hide_thinking = hide_thinking

    def on_start(self, start: Start) -> Iterator[Json]:
        usage = _usage(Usage(len(start.prompt_token_ids), 0, start.cached_tokens, 0))
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def on_open(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def on_delta(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        if block.kind == "text":
            yield _delta_event(block, {"type": "text_delta", "text": text})
        elif block.kind == "call":
            yield _delta_event(block, {"type": "input_json_delta", "partial_json": text})
        elif not self._hide_thinking:
            yield _delta_event(block, {"type": "thinking_delta", "thinking": text})

    def on_close(self, block: ReplyBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta_event(block, {"type": "signature_delta", "signature": self._signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def on_finish(self, finish: Finish) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(finish), "usage": _usage(finish.usage)}
        yield {"type": "message_stop"}

    def on_error(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic()

    def on_silence(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def result(self, finish: Finish) -> Json:
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(finish), "usage": _usage(finish.usage)}

    def _content(self, block: ReplyBlock) -> Json:
        if block.kind == "reasoning":
            text = "" if self._hide_thinking else block.text
            return {"type": "thinking", "thinking": text, "signature": self._signature(block)}
        if block.call is None:
            return {"type": "text", "text": block.text}
        try:
            arguments = json.loads(block.text)
        except ValueError:
            arguments = {}  # they are not written yet, or were cut off
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}

    def _signature(self, block: ReplyBlock) -> str:
        if block.status == "in_progress":
            return ""
        return pack_reasoning(block.text) if self._hide_thinking else _NO_SIGNATURE

    def _stop(self, finish: Finish) -> Json:
        sequence = finish.stop_reason if isinstance(finish.stop_reason, str) else None
        if finish.reason == "tool_calls":
            reason = "tool_use"
        elif finish.reason == "stop":
            reason = "stop_sequence" if sequence else "end_turn"
        elif self._ran_out_of_context(finish.usage):
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _ran_out_of_context(self, usage: Usage) -> bool:
        is_full = usage.prompt_tokens + usage.completion_tokens >= self._context_length
        return is_full and usage.completion_tokens != self._max_tokens


def _delta_event(block: ReplyBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    """In this API, `input_tokens` counts only the tokens that were not cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
