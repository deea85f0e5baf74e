"""Writes a reply as Ollama does: a JSON object on each line, of which the last has the counts and the times."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moonlet.entrypoints.api.dialects.logprobs import LogprobWriter
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.ollama.fields import json_line, timestamp
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Token


@dataclass
class _Piece:
    """What one object says."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class OllamaTranslator:
    """A tool call is sent whole, once its arguments are complete. One that the limit on tokens cuts off is not sent."""

    def __init__(self, service: Service, model: str | None, is_chat: bool, gives_context: bool = False) -> None:
        self._model = model or service.names[0]  # clients match replies to the name that they have sent
        self._is_chat = is_chat
        self._gives_context = gives_context
        self._logprobs = LogprobWriter(service.engine.tokenizer)
        self._record = current_record()
        self._model_ready = time.monotonic()
        self._context: list[int] = []
        self._call: CallStart | None = None
        self._arguments: list[str] = []
        self._finish: Finish | None = None

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        piece = self._read(events)
        if piece != _Piece():
            yield json_line(self._body(piece))

    def keep_alive(self) -> str:
        return json_line(self._body(_Piece()))

    def end(self, error: ApiError | None) -> Iterator[str]:
        yield json_line(error.ollama() if error else self._body(_Piece()) | self._ending())

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json:
        return self._body(self._read(replies[0])) | self._ending()

    def _read(self, events: Sequence[Event]) -> _Piece:
        piece = _Piece()
        for event in events:
            match event:
                case Start() if self._gives_context:
                    self._context += event.prompt_token_ids
                case Token(id, logprobs):
                    self._context.append(id)
                    if logprobs:
                        piece.logprobs.append(self._logprobs.entry(id, logprobs))
                case Text(text):
                    piece.text.append(text)
                case Reasoning(text):
                    piece.thinking.append(text)
                case CallStart():
                    piece.calls += self._close_call()
                    self._call = event
                case CallArguments(_, text):
                    self._arguments.append(text)
                case Finish():
                    piece.calls += self._close_call()
                    self._finish = event
        return piece

    def _close_call(self) -> list[Json]:
        call = self._call
        text = "".join(self._arguments)
        self._call = None
        self._arguments = []
        if call is None:
            return []
        try:
            arguments = json.loads(text)
        except ValueError:
            return []
        return [{"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}]

    def _body(self, piece: _Piece) -> Json:
        body: Json = {"model": self._model, "created_at": timestamp(time.time())}
        thinking = {"thinking": "".join(piece.thinking)} if piece.thinking else {}
        if self._is_chat:
            calls = {"tool_calls": piece.calls} if piece.calls else {}
            body["message"] = {"role": "assistant", "content": "".join(piece.text), **thinking, **calls}
        else:
            body |= {"response": "".join(piece.text), **thinking}
        if piece.logprobs:
            body["logprobs"] = piece.logprobs
        return body | {"done": False}

    def _ending(self) -> Json:
        assert self._finish
        usage = self._finish.usage
        record = self._record
        now = time.monotonic()
        first_token = record.first_token or now
        ending: Json = {
            "done": True,
            "done_reason": "length" if self._finish.reason in ("length", "abort") else "stop",
            "total_duration": nanoseconds(now - record.arrived),
            "load_duration": nanoseconds(self._model_ready - record.arrived),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(first_token - (record.scheduled or first_token)),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token),
        }
        if self._gives_context:
            ending["context"] = self._context
        return ending


def nanoseconds(seconds: float) -> int:
    """It is never 0, because clients divide by durations to show a speed."""
    return max(1, round(seconds * 1e9))
