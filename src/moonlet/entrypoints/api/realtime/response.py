"""One reply, as the events of OpenAI's response."""

import asyncio
import base64
from collections import Counter
from collections.abc import Sequence

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.history import History
from moonlet.entrypoints.api.realtime.items import Item, Part, new_id
from moonlet.entrypoints.api.realtime.outbox import Send
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Audio, CallArguments, CallStart, Event, Finish, Start, Text, Token
from moonlet.inputs.media.sound_files import SoundWriter
from moonlet.inputs.prompt import Prompt


class Response:
    """Without a `history` it is out of band: its items join no conversation."""

    def __init__(self, send: Send, session: Session, history: History | None, about: Json) -> None:
        """`about` has the fields that only the line knows."""
        self.id, self.history = new_id("resp"), history
        self._send, self._session, self._about = send, session, about
        self._spoken = "audio" in session.output_modalities
        self._stream, self._key = ("output_audio_transcript", "transcript") if self._spoken else ("output_text", "text")
        self.items: list[Item] = []
        self._message: Item | None = None
        self._sound: SoundWriter | None = None
        self._tokens: Counter[str] = Counter()
        self.seconds = 0.0  # of speech sent
        self.begun = asyncio.Event()  # the first sound or text is out, or none will come
        self._send("response.created", response=self._json_object("in_progress"))

    def count_media(self, prompt: Prompt) -> None:
        for span in prompt.spans:
            self._tokens["image" if span.item.kind == "image" else "audio"] += span.stop - span.start

    def step(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case Start():
                    self._tokens.update(input=len(event.prompt_token_ids), cached=event.cached_tokens)
                case Token():
                    self._tokens["output"] += 1
                case Text(text):
                    part, where = self._part()
                    setattr(part, self._key, getattr(part, self._key) + text)
                    self._send(f"response.{self._stream}.delta", **where, delta=text)
                    if not self._spoken:
                        self.begun.set()
                case Audio(pcm, rate):
                    output = self._session.audio.output
                    self._sound = self._sound or SoundWriter(output.format.law or "pcm16", rate, speed=output.speed)
                    self._play(self._sound.write(pcm))
                case CallStart(_, id, name):
                    self._open(Item(type="function_call", call_id=id, name=name, arguments=""))
                case CallArguments(_, text):
                    call = next(item for item in reversed(self.items) if item.call_id)
                    call.arguments = (call.arguments or "") + text
                    where = self._where(call) | {"call_id": call.call_id}
                    self._send("response.function_call_arguments.delta", **where, delta=text)
                case Finish(reason):
                    if self._sound:
                        self._play(self._sound.close())
                    if reason == "length":
                        self.end("incomplete", reason="max_output_tokens")
                    else:
                        self.end("completed")

    def fail(self, error: ApiError) -> None:
        self.end("failed", error=error_fields(error))

    def end(self, status: str, **details: object) -> None:
        for item in self.items:
            item.status, where = "completed" if status == "completed" else "incomplete", self._where(item)
            if item is self._message:
                self._close_part()
            elif status == "completed":  # clients run a call when they see this
                call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
                self._send("response.function_call_arguments.done", **where, **call)
            self._send("response.output_item.done", **self._about_item(item))
            if self.history:
                self.history.done(item)
        more = {"status_details": {"type": status, **details} if details else None, "usage": self._usage()}
        self._send("response.done", response=self._json_object(status) | more)
        self.begun.set()

    def _open(self, item: Item) -> None:
        item.status = "in_progress"
        if self.history:
            self.history.make_room(item)
        self.items.append(item)
        self._send("response.output_item.added", **self._about_item(item))
        if self.history:
            self.history.add(item)

    def _part(self) -> tuple[Part, Json]:
        """The message's one part, and the fields that name it. It is opened when it is first needed."""
        if not (message := self._message):
            self._open(message := Item(role="assistant"))
            self._message = message
            message.content.append(
                Part(type="output_audio", transcript="") if self._spoken else Part(type="output_text", text="")
            )
            self._send("response.content_part.added", **self._part()[1], part=self._part_object(""))
        return message.content[0], self._where(message) | {"content_index": 0}

    def _close_part(self) -> None:
        part, where = self._part()
        if self._spoken:
            self._send("response.output_audio.done", **where)
        text = getattr(part, self._key)
        self._send(f"response.{self._stream}.done", **where, **{self._key: text})
        self._send("response.content_part.done", **where, part=self._part_object(text))

    def _play(self, data: bytes) -> None:
        if data:
            format, (part, where) = self._session.audio.output.format, self._part()
            part.add_speech(seconds := len(data) / format.sample_rate / (1 if format.law else 2))
            self.seconds += seconds
            self._send("response.output_audio.delta", **where, delta=base64.b64encode(data).decode())
            self.begun.set()

    def _part_object(self, text: str) -> Json:
        return {"type": "audio" if self._spoken else "text", self._key: text}

    def _where(self, item: Item) -> Json:
        index = [each.id for each in self.items].index(item.id)
        return {"response_id": self.id, "item_id": item.id, "output_index": index}

    def _about_item(self, item: Item) -> Json:
        return {"response_id": self.id, "output_index": self._where(item)["output_index"], "item": item.json_object()}

    def _json_object(self, status: str) -> Json:
        session = self._session
        return self._about | {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.json_object() for item in self.items],
            "output_modalities": ["audio" if self._spoken else "text"],
            "max_output_tokens": session.max_output_tokens,
            "audio": {"output": session.audio.output.model_dump(exclude_none=True, exclude={"speed"})},
            "usage": None,
        }

    def _usage(self) -> Json:
        """The talker's frames are no tokens of the context, and are not counted."""
        count = self._tokens
        media = {f"{kind}_tokens": min(count[kind], count["input"]) for kind in ("audio", "image")}
        text = count["input"] - sum(media.values())
        return {
            "input_tokens": count["input"],
            "output_tokens": count["output"],
            "total_tokens": count["input"] + count["output"],
            "input_token_details": media | {"text_tokens": text, "cached_tokens": count["cached"]},
            "output_token_details": {"text_tokens": count["output"], "audio_tokens": 0},
        }


def error_fields(error: ApiError) -> Json:
    """A code is always a word here, where HTTP's may be the status."""
    return error.openai()["error"] | {
        "code": error.code or ("server_error" if error.status >= 500 else "invalid_value")
    }
