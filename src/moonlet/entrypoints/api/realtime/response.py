"""Sends one reply of the engine as the events of a Realtime response."""

import asyncio
import base64
from collections import Counter
from collections.abc import Sequence

from moonlet.entrypoints.api.realtime.conversation import RealtimeConversation
from moonlet.entrypoints.api.realtime.items import ContentPart, ConversationItem, new_id
from moonlet.entrypoints.api.realtime.outbox import SendEvent, error_object
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Audio, CallArguments, CallStart, Event, Finish, Start, Text, Token
from moonlet.inputs.media.sound_files import SoundWriter
from moonlet.inputs.prompt import Prompt


class RealtimeResponse:
    """Without a `conversation` the response is out of band, and its items are kept nowhere."""

    def __init__(
        self,
        send: SendEvent,
        session: Session,
        metadata: Json | None,
        conversation: RealtimeConversation | None = None,
        conversation_id: str | None = None,
    ) -> None:
        self.id = new_id("resp")
        self.conversation = conversation
        self.audio_seconds = 0.0  # that have been sent
        self.output_started = asyncio.Event()  # the first audio or text has been sent, or none will be

        self._send = send
        self._session = session
        self._metadata = metadata
        self._conversation_id = conversation_id
        self._spoken = "audio" in session.output_modalities
        self._output: list[ConversationItem] = []
        self._message: ConversationItem | None = None  # it has one content part
        self._encoder: SoundWriter | None = None
        self._token_counts: Counter[str] = Counter()
        self._send("response.created", response=self._to_json("in_progress"))

    def count_media_tokens(self, prompt: Prompt) -> None:
        for span in prompt.spans:
            self._token_counts["image" if span.item.kind == "image" else "audio"] += span.stop - span.start

    def step(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case Start():
                    self._token_counts.update(input=len(event.prompt_token_ids), cached=event.cached_tokens)
                case Token():
                    self._token_counts["output"] += 1
                case Text(text):
                    self._add_text(text)
                case Audio(pcm, rate):
                    if not self._encoder:
                        output = self._session.audio.output
                        self._encoder = SoundWriter(output.format.law or "pcm16", rate, speed=output.speed)
                    self._add_audio(self._encoder.write(pcm))
                case CallStart(_, call_id, name):
                    self._add_item(ConversationItem(type="function_call", call_id=call_id, name=name, arguments=""))
                case CallArguments(_, text):
                    self._add_arguments(text)
                case Finish(reason):
                    if self._encoder:
                        self._add_audio(self._encoder.close())
                    if reason == "length":
                        self.end("incomplete", reason="max_output_tokens")
                    else:
                        self.end("completed")

    def fail(self, error: Exception) -> None:
        self.end("failed", error=error_object(error))

    def end(self, status: str, **details: object) -> None:
        for item in self._output:
            item.status = "completed" if status == "completed" else "incomplete"
            if item is self._message:
                self._close_part()
            elif status == "completed":  # clients run a call when they see this event
                call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
                self._send("response.function_call_arguments.done", **self._item_ids(item), **call)
            self._announce("response.output_item.done", item)
            if self.conversation:
                self.conversation.mark_done(item)
        response = self._to_json(status)
        response["status_details"] = {"type": status, **details} if details else None
        response["usage"] = self._usage()
        self._send("response.done", response=response)
        self.output_started.set()

    def _add_item(self, item: ConversationItem) -> None:
        item.status = "in_progress"
        if self.conversation:
            self.conversation.make_room(item)
        self._output.append(item)
        self._announce("response.output_item.added", item)
        if self.conversation:
            self.conversation.add(item)

    def _add_arguments(self, text: str) -> None:
        call = next(item for item in reversed(self._output) if item.type == "function_call")
        call.arguments = (call.arguments or "") + text
        self._send("response.function_call_arguments.delta", **self._item_ids(call), call_id=call.call_id, delta=text)

    def _add_text(self, text: str) -> None:
        part = self._open_part()
        if self._spoken:
            part.transcript = (part.transcript or "") + text
            self._send("response.output_audio_transcript.delta", **self._part_ids(), delta=text)
        else:
            part.text = (part.text or "") + text
            self._send("response.output_text.delta", **self._part_ids(), delta=text)
            self.output_started.set()

    def _add_audio(self, data: bytes) -> None:
        if not data:
            return
        seconds = len(data) / self._session.audio.output.format.bytes_per_second
        self._open_part().add_output_audio(seconds)
        self.audio_seconds += seconds
        self._send("response.output_audio.delta", **self._part_ids(), delta=base64.b64encode(data).decode())
        self.output_started.set()

    def _open_part(self) -> ContentPart:
        """Return the message's part. It is made on first use, since a response may consist of calls alone."""
        if not self._message:
            message = ConversationItem(role="assistant")
            self._add_item(message)
            self._message = message
            if self._spoken:
                message.content.append(ContentPart(type="output_audio", transcript=""))
            else:
                message.content.append(ContentPart(type="output_text", text=""))
            self._send("response.content_part.added", **self._part_ids(), part=self._part_json())
        return self._message.content[0]

    def _close_part(self) -> None:
        part = self._open_part()
        if self._spoken:
            self._send("response.output_audio.done", **self._part_ids())
            self._send("response.output_audio_transcript.done", **self._part_ids(), transcript=part.transcript)
        else:
            self._send("response.output_text.done", **self._part_ids(), text=part.text)
        self._send("response.content_part.done", **self._part_ids(), part=self._part_json())

    def _part_json(self) -> Json:
        """The events about a part give it other type names than the item does."""
        part = self._open_part()
        if self._spoken:
            return {"type": "audio", "transcript": part.transcript}
        return {"type": "text", "text": part.text}

    def _item_ids(self, item: ConversationItem) -> Json:
        return {"response_id": self.id, "item_id": item.id, "output_index": self._output_index(item)}

    def _part_ids(self) -> Json:
        assert self._message
        return self._item_ids(self._message) | {"content_index": 0}

    def _output_index(self, item: ConversationItem) -> int:
        return [each.id for each in self._output].index(item.id)

    def _announce(self, event_type: str, item: ConversationItem) -> None:
        self._send(event_type, response_id=self.id, output_index=self._output_index(item), item=item.to_json())

    def _to_json(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "conversation_id": self._conversation_id,
            "metadata": self._metadata,
            "status": status,
            "status_details": None,
            "output": [item.to_json() for item in self._output],
            "output_modalities": ["audio" if self._spoken else "text"],
            "max_output_tokens": self._session.max_output_tokens,
            "audio": {"output": self._session.audio.output.model_dump(exclude_none=True, exclude={"speed"})},
            "usage": None,
        }

    def _usage(self) -> Json:
        """The talker's frames take no room in the context, so they are not counted as tokens."""
        counts = self._token_counts
        # A response that was cancelled before its prompt was read has no input tokens of any kind.
        audio_tokens = min(counts["audio"], counts["input"])
        image_tokens = min(counts["image"], counts["input"])
        return {
            "input_tokens": counts["input"],
            "output_tokens": counts["output"],
            "total_tokens": counts["input"] + counts["output"],
            "input_token_details": {
                "text_tokens": counts["input"] - audio_tokens - image_tokens,
                "audio_tokens": audio_tokens,
                "image_tokens": image_tokens,
                "cached_tokens": counts["cached"],
            },
            "output_token_details": {"text_tokens": counts["output"], "audio_tokens": 0},
        }
