"""OpenAI's audio transcriptions, as a question to a model that hears."""

from collections.abc import Iterator, Sequence
from typing import Literal

from starlette.responses import Response

from moonlet.api.dialects.fields import GenerationRequest
from moonlet.api.errors import ApiError
from moonlet.api.service import Service
from moonlet.api.transport import Json, event
from moonlet.chat.conversation import Conversation, Media, Message
from moonlet.chat.events import Event, Text, fold


class TranscriptionRequest(GenerationRequest):
    file: bytes
    language: str = ""
    prompt: str = ""
    temperature: float | None = 0
    max_completion_tokens: int | None = None
    response_format: Literal["json", "text"] = "json"  # type: ignore[assignment]


async def create(service: Service, request: TranscriptionRequest) -> Response:
    instruction = "Transcribe the audio into text."
    if request.language:
        instruction += f" Its language code is {request.language}."
    if request.prompt:
        instruction += f" Context: {request.prompt}"
    message = Message("user", [Media("audio", request.file, "file"), instruction])
    conversation = Conversation([message])
    params = request.model_copy(update={"response_format": None}).sampling(max_tokens=request.max_completion_tokens)

    transcript = _Transcript(request.response_format == "text")
    return await service.respond(lambda: [service.engine.request(conversation, params)], transcript, request.stream)


class _Transcript:
    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self._events: list[Event] = []

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        self._events += events
        return (
            event({"type": "transcript.text.delta", "delta": each.text}) for each in events if isinstance(each, Text)
        )

    def end(self, error: ApiError | None) -> Iterator[str]:
        yield event(error.openai() if error else {"type": "transcript.text.done"} | _summary(self._events))
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str:
        return fold(replies[0]).text if self._plain else _summary(replies[0])


def _summary(events: Sequence[Event]) -> Json:
    reply = fold(events)
    tokens = {"input_tokens": reply.usage.prompt_tokens, "output_tokens": reply.usage.completion_tokens}
    return {"text": reply.text, "usage": {"type": "tokens", **tokens, "total_tokens": sum(tokens.values())}}
