"""One WebSocket's state, and what each of the client's events does to it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.names import unless_openais
from moonlet.entrypoints.api.body import validate
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.history import History
from moonlet.entrypoints.api.realtime.items import Item, Part, from_base64, new_id
from moonlet.entrypoints.api.realtime.listener import Listener
from moonlet.entrypoints.api.realtime.outbox import Hold, Send
from moonlet.entrypoints.api.realtime.responder import Responder
from moonlet.entrypoints.api.realtime.response import Response
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.realtime.transcriber import Transcriber
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, to_json
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import expect, inline, objects, optional


class _Created(BaseModel):
    item: Item


class Line:
    def __init__(self, service: Service, send: Send, hold: Hold, session: Session) -> None:
        self._service, self._engine, self._send, self._hold = service, service.engine, send, hold
        self._id, self._session, self._session_size = new_id("sess"), session, 0
        self._history = History(send)
        self.responder = Responder(service, send, self._history, self._response_ended)
        self.transcriber = Transcriber(service, send, self._history, self.responder)
        self._listener = Listener(self._engine, send, self, session.audio.input)
        self._owed = False  # a turn has ended while the reply to an earlier one goes on
        self._handlers: dict[str, Callable[[Json], Awaitable[None] | None]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": lambda event: self._listener.commit(),
            "input_audio_buffer.clear": lambda event: self._listener.clear(),
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": self._delete,
            "response.create": self._create_response,
            "response.cancel": self._cancel,
        }
        self._tell_session("created")

    async def obey(self, event: Json) -> None:
        if (type := expect(event.get("type"), str, "type")) not in self._handlers:
            message = f"There is no event {type[:60]!r}; this server takes {', '.join(self._handlers)}."
            raise ApiError(400, message, "type", "invalid_event")
        try:
            if work := self._handlers[type](event):
                await work
        finally:
            self._hold(self._size)

    # What the listener reports.

    def speech_started(self) -> None:
        rule = self._session.audio.input.turn_detection
        if rule and rule.interrupt_response and (response := self.responder.current):
            self._owed = False
            self.responder.cancel(response, "turn_detected")

    def heard_so_far(self, part: Part) -> None:
        if self._session.type == "realtime":
            self.responder.read_ahead(self._session, part)

    def turn_ended(self, item: Item, detected: bool) -> None:
        self._history.make_room(item)
        previous = self._history.items[-1].id if self._history.items else None
        self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        self._add(item)
        rule = self._session.audio.input.turn_detection
        if detected and rule and rule.create_response and self._session.type == "realtime":
            self._owed = True
            self._respond_if_owed()

    # The client's events.

    def _update(self, event: Json) -> None:
        changes = expect(event.get("session"), dict, "session")
        self._service.check_model(unless_openais(optional(changes, "model", str, "session")))
        session = self._session.updated(changes, self._engine, "session")
        self._reserve(size := 8 * len(to_json(session.model_dump())))
        self._session, self._session_size = session, size
        self._listener.configure(session.audio.input)
        self._tell_session("updated")

    async def _append(self, event: Json) -> None:
        pcm = self._listener.decoded(from_base64(event.get("audio"), "audio"), "audio")
        self._reserve(len(pcm))
        await self._listener.append(pcm)

    async def _create_item(self, event: Json) -> None:
        item = await self._read_item(event.get("item"), "item")
        after = None if (given := event.get("previous_item_id")) is None else expect(given, str, "previous_item_id")
        self._reserve(item.size)
        self._history.make_room(item)
        self._add(item, after)

    def _retrieve(self, event: Json) -> None:
        self._send("conversation.item.retrieved", item=self._item(event, "retrieve").json_object(with_media=True))

    def _truncate(self, event: Json) -> None:
        item, end = self._item(event, "truncate"), expect(event.get("audio_end_ms"), int, "audio_end_ms")
        index = expect(event.get("content_index", 0), int, "content_index")
        if not (0 <= index < len(item.content) and (part := item.content[index]).type == "output_audio"):
            raise ApiError(400, "Only the assistant's audio can be truncated.", "item_id", "unsupported_content_type")
        if not 0 <= end <= (length := math.ceil(1000 * part.seconds)):
            raise RequestError(f"must be from 0 to the {length} ms that the audio lasts", "audio_end_ms")
        if item.status == "in_progress" and (response := self.responder.current):
            self.responder.cancel(response, "client_cancelled")
        part.truncate(end / 1000, complete=item.status == "completed")
        self._send("conversation.item.truncated", item_id=item.id, content_index=index, audio_end_ms=int(end))

    def _delete(self, event: Json) -> None:
        self._history.delete([self._item(event, "delete")])

    async def _create_response(self, event: Json) -> None:
        asked = expect(event.get("response") or {}, dict, "response")
        if asked.get("conversation") not in (None, "auto", "none"):
            raise RequestError("must be auto or none", "response.conversation")
        session, items = self._session.updated(asked, self._engine, "response"), self._history.items
        if asked.get("input") is not None:
            items = [await self._input_item(*pair) for pair in objects(asked["input"], "response.input")]
        metadata = optional(asked, "metadata", dict, "response")
        self._reserve(self._session_size + 8 * len(to_json(asked)))
        self.responder.respond(session, items, asked.get("conversation") != "none", metadata)
        self._listener.expect_speech(None)

    def _cancel(self, event: Json) -> None:
        id = event.get("response_id")
        named = next((response for response in self.responder.running if response.id == id), None)
        if not (response := named if id else self.responder.current):
            raise ApiError(400, "There is no active response to cancel.", code="response_cancel_not_active")
        self.responder.cancel(response, "client_cancelled")
        self._response_ended(response)

    def _item(self, event: Json, action: str) -> Item:
        return self._history.find(expect(event.get("item_id"), str, "item_id"), code=f"item_{action}_invalid_item_id")

    async def _input_item(self, given: Json, field: str) -> Item:
        if given.get("type") == "item_reference":
            return self._history.find(expect(given.get("id"), str, f"{field}.id"), f"{field}.id")
        return await self._read_item(given, field)

    async def _read_item(self, given: Any, field: str) -> Item:
        """Its media are tried out now, or one bad picture would fail every later response."""
        item = validate({"item": given}, _Created).item
        item.check(field)

        def read_media() -> None:
            for index, part in enumerate(item.content):
                where = f"{field}.content[{index}]"
                if part.type == "input_image":
                    url = inline(expect(part.image_url, str, f"{where}.image_url"))
                    part.keep_picture(self._engine.prompter.reader.fetch(url))
                elif part.type == "input_audio" and (part.audio or not part.transcript):
                    pcm = self._listener.decoded(from_base64(part.audio, f"{where}.audio"), f"{where}.audio")
                    part.keep_sound(pcm, self._session.audio.input.format.sample_rate)
            parts = [part.content(f"{field}.content[{index}]") for index, part in enumerate(item.content)]
            self._engine.prompt(Conversation([Message("user", parts)]))

        if any(part.type in ("input_image", "input_audio") for part in item.content):
            await asyncio.to_thread(read_media)
        return item

    def _add(self, item: Item, after: str | None = None) -> None:
        self._history.add(item, after)
        self._history.done(item)
        self.transcriber.add(item, self._session)

    def _response_ended(self, response: Response) -> None:
        if response.history:
            self._listener.expect_speech(after=response.seconds)
            self._respond_if_owed()

    def _respond_if_owed(self) -> None:
        if self._owed and not self.responder.current:
            self._owed = False
            self.responder.respond(self._session, self._history.items)
            self._listener.expect_speech(None)

    @property
    def _size(self) -> int:
        return self._session_size + self._history.size + self._listener.size

    def _reserve(self, size: int) -> None:
        if not self._hold(self._size + size):
            message = "The server has no memory left for this line (--request-memory-bytes); delete items or try again."
            raise ApiError(503, message, code="server_overloaded")

    def _tell_session(self, what: str) -> None:
        about = {"id": self._id, "object": "realtime.session", "model": self._service.names[0]}
        self._send(f"session.{what}", session=about | self._session.json_object())
