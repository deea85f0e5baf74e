"""Conversation items in OpenAI's shape, and the chat messages that they stand for."""

import base64
import binascii
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, PrivateAttr

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.realtime.schema import RealtimeModel
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Media, Message, ToolCall
from moonlet.inputs.chat.messages import compact, expect
from moonlet.inputs.media.sound_files import wav_file, wav_samples

_PART_TYPES_BY_ROLE = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}
# The fields that each type of content part and of item has, apart from those that all have.
_FIELDS_BY_TYPE = {
    "input_text": ("text",),
    "output_text": ("text",),
    "input_audio": ("audio", "transcript"),
    "output_audio": ("audio", "transcript"),
    "input_image": ("image_url", "detail"),
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_COMMON_FIELDS = ("type", "id", "object", "status")

_OBJECT_BYTES = 1024  # the memory that a part or an item takes when it is empty
_BYTES_PER_CHARACTER = 4  # the most that Python takes
_SPOKEN_BYTES_PER_SECOND = 15  # of UTF-8, which is about right for English and for Chinese


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:22]}"  # OpenAI's ids have at most 32 characters


def from_base64(text: str, field: str) -> bytes:
    try:
        return binascii.a2b_base64("".join(text.split()), strict_mode=True) if text else b""
    except ValueError as error:
        raise RequestError(f"is not base64 ({error})", field) from None


class ContentPart(RealtimeModel):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None  # in base64, until `set_audio` has the samples
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None

    _file: bytes | None = PrivateAttr(None)  # an image, or a WAV file
    _seconds: float = PrivateAttr(0)

    @classmethod
    def of_audio(cls, pcm: bytes, rate: int) -> "ContentPart":
        part = cls(type="input_audio")
        part.set_audio(pcm, rate)
        return part

    def set_image(self, file: bytes) -> None:
        self._file = file

    def set_audio(self, pcm: bytes, rate: int) -> None:
        self._file = wav_file(pcm, rate)
        self._seconds = len(pcm) / 2 / rate
        self.audio = None

    def add_output_audio(self, seconds: float) -> None:
        """The model remembers its own turns as text, so only the length of their audio is kept."""
        self._seconds += seconds

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def size(self) -> int:
        """The bytes of memory that it takes."""
        text_bytes = _BYTES_PER_CHARACTER * len(self.text or self.transcript or "")
        return _OBJECT_BYTES + len(self._file or b"") + len(self.image_url or "") + text_bytes

    def check(self, field: str) -> None:
        """Check a part that a client has sent."""
        _refuse_other_fields(self, _FIELDS_BY_TYPE[self.type], field)
        if self.type in ("input_text", "output_text"):
            expect(self.text, str, f"{field}.text")
        if self.type == "output_audio":
            if self.audio and not self.transcript:
                raise RequestError("the model reads its own turns as text; send the transcript", f"{field}.audio")
            self.audio = None

    def to_chat_part(self, field: str) -> str | Media:
        if self._file is None:
            return self.text or self.transcript or ""
        return Media(self.type.removeprefix("input_"), self._file, field, low_detail=self.detail == "low")

    def to_json(self, with_media: bool = False) -> Json:
        fields = self.model_dump(exclude_none=True, exclude=None if with_media else {"image_url"})
        if with_media and self._file and self._seconds:
            fields["audio"] = base64.b64encode(wav_samples(self._file)).decode()
        return fields

    def truncate(self, seconds: float, complete: bool) -> None:
        """Keep the words that were heard by then. The talker gives no times, so this assumes an even pace."""
        if complete and seconds >= self._seconds:
            return
        text = (self.transcript or "").encode()
        # The text of an unfinished reply may be far ahead of its audio, so their ratio says nothing.
        bytes_per_second = len(text) / self._seconds if complete else _SPOKEN_BYTES_PER_SECOND
        heard = text[: int(bytes_per_second * seconds)].decode(errors="ignore")
        may_end_inside_a_word = len(heard.encode()) < len(text) and heard[-1:].isascii()
        self.transcript = heard.rpartition(" ")[0] if may_end_inside_a_word else heard
        self._seconds = seconds


class ConversationItem(RealtimeModel):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: str = Field(default_factory=lambda: new_id("item"), min_length=1, max_length=256)
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: list[ContentPart] = Field(default=[], max_length=256)
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None

    def check(self, field: str) -> None:
        """Check an item that a client has sent, and fill in what it may leave out."""
        self.status = "completed"  # OpenAI gives a client's status no effect
        if self.type == "function_call" and not self.call_id:
            self.call_id = new_id("call")
        own_fields = _FIELDS_BY_TYPE[self.type]
        for name in own_fields:
            if name != "content":
                expect(getattr(self, name), str, f"{field}.{name}")
        _refuse_other_fields(self, own_fields, field)
        for index, part in enumerate(self.content):
            allowed = _PART_TYPES_BY_ROLE[self.role or ""]
            if part.type not in allowed:
                raise RequestError(f"this item takes {', '.join(allowed)}", f"{field}.content[{index}].type")
            part.check(f"{field}.content[{index}]")

    @property
    def size(self) -> int:
        """The bytes of memory that it takes."""
        characters = sum(len(text or "") for text in (self.call_id, self.name, self.arguments, self.output))
        return _OBJECT_BYTES + sum(part.size for part in self.content) + _BYTES_PER_CHARACTER * characters

    def to_json(self, with_media: bool = False) -> Json:
        fields = self.model_dump(exclude_none=True, exclude={"content"})
        if self.type == "message":
            fields["content"] = [part.to_json(with_media) for part in self.content]
        return fields


def _refuse_other_fields(given: ContentPart | ConversationItem, own_fields: Collection[str], field: str) -> None:
    for name, value in given:
        if value and name not in own_fields and name not in _COMMON_FIELDS:
            raise RequestError(f"the type {given.type} has no such field", f"{field}.{name}")


def to_messages(items: Sequence[ConversationItem]) -> list[Message]:
    """Calls join the assistant's message before them. A call that was cut off is left out, as is an empty message."""
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append(Message("tool", item.output or "", tool_call_id=item.call_id))
        elif item.type == "function_call" and item.status == "completed":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            call = ToolCall(item.call_id or "", item.name or "", item.arguments or "{}")
            messages[-1] = replace(messages[-1], tool_calls=[*messages[-1].tool_calls, call])
        elif item.role:
            parts = [part.to_chat_part(item.id) for part in item.content]
            if any(parts):
                messages.append(Message(item.role, compact([part for part in parts if part])))
    return messages


def oldest_turns(items: Sequence[ConversationItem], share: float) -> list[ConversationItem]:
    """Return the items of that share of the turns: at least one turn, but never the last, nor system messages."""
    droppable = [item for item in items if item.role != "system"]
    later_starts = [index for index, item in enumerate(droppable) if item.role == "user" and index > 0]
    if not later_starts:
        return []
    num_turns = len(later_starts) + 1
    num_dropped = min(max(1, int(share * num_turns)), num_turns - 1)
    return droppable[: later_starts[num_dropped - 1]]
