"""The events that a client sends, with the fields that each may have."""

from typing import Any, Literal

from pydantic import Field

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.items import ConversationItem
from moonlet.entrypoints.api.realtime.schema import RealtimeModel, parse
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import expect


class ClientEvent(RealtimeModel):
    type: str
    event_id: str | None = None


class SessionUpdate(ClientEvent):
    session: Json  # it is partial, so it is validated once it has been merged into the session


class AudioAppend(ClientEvent):
    audio: str


class AudioCommit(ClientEvent):
    pass


class AudioClear(ClientEvent):
    pass


class ItemCreate(ClientEvent):
    item: ConversationItem
    previous_item_id: str | None = None


class ItemRetrieve(ClientEvent):
    item_id: str


class ItemTruncate(ClientEvent):
    item_id: str
    content_index: int = 0
    audio_end_ms: int


class ItemDelete(ClientEvent):
    item_id: str


class ResponseAudio(RealtimeModel):
    output: Json | None = None


class ResponseConfig(RealtimeModel):
    conversation: Literal["auto", "none"] = "auto"
    input: list[Json] | None = Field(default=None, fail_fast=True)
    metadata: Json | None = None

    # These replace the session's fields for one response, and are validated as those.
    audio: ResponseAudio | None = None
    instructions: Any = None
    output_modalities: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    max_output_tokens: Any = None
    reasoning: Any = None
    truncation: Any = None
    prompt: Any = None
    temperature: Any = None
    seed: Any = None
    cache_salt: Any = None

    def session_changes(self) -> Json:
        return self.model_dump(exclude_unset=True, exclude={"conversation", "input", "metadata"})


class ResponseCreate(ClientEvent):
    response: ResponseConfig = ResponseConfig()


class ResponseCancel(ClientEvent):
    response_id: str | None = None


EVENT_TYPES: dict[str, type[ClientEvent]] = {
    "session.update": SessionUpdate,
    "input_audio_buffer.append": AudioAppend,
    "input_audio_buffer.commit": AudioCommit,
    "input_audio_buffer.clear": AudioClear,
    "conversation.item.create": ItemCreate,
    "conversation.item.retrieve": ItemRetrieve,
    "conversation.item.truncate": ItemTruncate,
    "conversation.item.delete": ItemDelete,
    "response.create": ResponseCreate,
    "response.cancel": ResponseCancel,
}


def parse_event(given: Json) -> ClientEvent:
    event_type = expect(given.get("type"), str, "type")
    if event_type not in EVENT_TYPES:
        message = f"There is no event {event_type[:60]!r}; this server takes {', '.join(EVENT_TYPES)}."
        raise ApiError(400, message, "type", "invalid_event")
    return parse(given, EVENT_TYPES[event_type])
