"""The entries of a conversation, in OpenAI's shape, and what they are to the model."""

import base64
import binascii
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PrivateAttr

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.realtime.session import Fields
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Media, Message, ToolCall
from moonlet.inputs.chat.messages import compact, expect
from moonlet.inputs.media.sound_files import wav_file, wav_samples

_PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}
_PART_BYTES = 1024  # as objects
_SPOKEN_BYTES_PER_SECOND = 15  # of UTF-8, which is about right for English and for Chinese


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:22]}"  # OpenAI's have at most 32 characters


def from_base64(text: object, field: str) -> bytes:
    data = expect(text, str, field)
    try:
        return binascii.a2b_base64("".join(data.split()), strict_mode=True) if data else b""
    except ValueError as error:
        raise RequestError(f"is not base64 ({error})", field) from None


class Part(Fields):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None  # only on the way in
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None

    _file: bytes | None = PrivateAttr(None)  # a picture, or a WAV
    _seconds: float = PrivateAttr(0)

    def keep_picture(self, file: bytes) -> None:
        self._file = file

    def keep_sound(self, pcm: bytes, rate: int) -> "Part":
        self._file, self._seconds, self.audio = wav_file(pcm, rate), len(pcm) / 2 / rate, None
        return self

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def size(self) -> int:
        return (
            _PART_BYTES
            + len(self._file or b"")
            + len(self.image_url or "")
            + 4 * len(self.text or self.transcript or "")
        )

    def content(self, field: str) -> str | Media:
        if self._file is None:
            return self.text or self.transcript or ""
        return Media(self.type.removeprefix("input_"), self._file, field, low_detail=self.detail == "low")

    def json_object(self, with_media: bool = False) -> Json:
        fields = self.model_dump(exclude_none=True, exclude=None if with_media else {"image_url"})
        if with_media and self._file and self._seconds:
            fields["audio"] = base64.b64encode(wav_samples(self._file)).decode()
        return fields

    def add_speech(self, seconds: float) -> None:
        self._seconds += seconds

    def truncate(self, seconds: float, complete: bool) -> None:
        """Keep the words that were heard by then. The talker gives no times, so this takes an even pace."""
        text = (self.transcript or "").encode()
        if complete and seconds >= self._seconds:
            return
        pace = len(text) / self._seconds if complete else _SPOKEN_BYTES_PER_SECOND  # else the text may be far ahead
        heard = text[: int(pace * seconds)].decode(errors="ignore")
        if len(heard.encode()) < len(text) and heard[-1:].isascii():
            heard = heard.rpartition(" ")[0]
        self.transcript, self._seconds = heard, seconds


class Item(Fields):
    id: str = Field(default_factory=lambda: new_id("item"), min_length=1, max_length=256)
    type: Literal["message", "function_call", "function_call_output"] = "message"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: list[Part] = Field(default=[], max_length=256)
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None

    def check(self, field: str) -> None:
        """Of a client's."""
        needed = {"message": ["role"], "function_call": ["name", "arguments"]}.get(self.type, ["call_id", "output"])
        for name in needed:
            expect(getattr(self, name), str, f"{field}.{name}")
        allowed = _PART_TYPES[self.role] if self.role and self.type == "message" else ()
        for index, part in enumerate(self.content):
            where = f"{field}.content[{index}]"
            if part.type not in allowed:
                raise RequestError(f"this item takes {', '.join(allowed) or 'no content'}", f"{where}.type")
            if part.type.endswith("text"):
                expect(part.text, str, f"{where}.text")
        if self.type == "function_call":
            self.call_id = self.call_id or new_id("call")
        self.status = "completed"  # OpenAI gives a client's no effect

    @property
    def size(self) -> int:
        texts = self.call_id, self.name, self.arguments, self.output
        return _PART_BYTES + sum(part.size for part in self.content) + 4 * sum(len(text or "") for text in texts)

    def json_object(self, with_media: bool = False) -> Json:
        fields: dict[str, Any] = self.model_dump(exclude_none=True, exclude={"content"}) | {"object": "realtime.item"}
        if self.type == "message":
            fields["content"] = [part.json_object(with_media) for part in self.content]
        return fields


def messages_of(items: Sequence[Item]) -> list[Message]:
    """Calls join the assistant's turn before them. One that was cut off is left out, as is a turn without words."""
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append(Message("tool", item.output or "", tool_call_id=item.call_id))
        elif item.type == "function_call" and item.status == "completed":
            call = ToolCall(item.call_id or "", item.name or "", item.arguments or "{}")
            turn = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant")
            messages.append(replace(turn, tool_calls=[*turn.tool_calls, call]))
        elif item.role and (parts := [content for part in item.content if (content := part.content(item.id))]):
            messages.append(Message(item.role, compact(parts)))
    return messages


def oldest_turns(items: Sequence[Item], share: float) -> list[Item]:
    """The items of that share of the turns, but of one at least, and never of the last. System messages stay."""
    others = [item for item in items if item.role != "system"]
    starts = [place for place, item in enumerate(others) if item.role == "user" and place]
    return others[: starts[min(max(1, int(share * (len(starts) + 1))), len(starts)) - 1]] if starts else []
