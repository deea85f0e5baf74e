"""The state of one Realtime connection, and what each of the client's events does to it."""

import asyncio
import math

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.names import is_openai_name
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime import events
from moonlet.entrypoints.api.realtime.conversation import RealtimeConversation
from moonlet.entrypoints.api.realtime.input_audio import InputAudioProcessor
from moonlet.entrypoints.api.realtime.items import ContentPart, ConversationItem, new_id
from moonlet.entrypoints.api.realtime.outbox import HoldMemory, SendEvent
from moonlet.entrypoints.api.realtime.responder import Responder
from moonlet.entrypoints.api.realtime.response import RealtimeResponse
from moonlet.entrypoints.api.realtime.schema import parse
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.realtime.transcriber import InputTranscriber
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, to_json
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import expect, inline

_PARSED_BYTES_PER_JSON_BYTE = 8


class RealtimeConnection:
    def __init__(
        self, service: Service, send: SendEvent, hold_memory: HoldMemory, session: Session, model: str | None
    ) -> None:
        """`model` is as the URL spells it."""
        self._service = service
        self._model_names = {model, *service.names}
        self._send = send
        self._hold_memory = hold_memory
        self._session_id = new_id("sess")
        self._session = session
        self._session_size = 0
        self._conversation = RealtimeConversation(send)
        self._input_audio = InputAudioProcessor(service.engine, send, self, session.audio.input)
        self._response_pending = False  # a turn has ended while the response to an earlier one goes on
        self.responder = Responder(service, send, self._conversation, self._on_response_ended)
        self.transcriber = InputTranscriber(service, send, self._conversation, self.responder)
        self._send_session("session.created")

    @property
    def busy(self) -> bool:
        """Whether the client is waiting for the server."""
        return bool(self.responder.running) or self.transcriber.busy

    @property
    def heard_at(self) -> float:
        """When the user last spoke, by `time.monotonic`. An open microphone in a quiet room does not count."""
        return self._input_audio.heard_at

    async def handle(self, given: Json) -> None:
        try:
            await self._dispatch(events.parse_event(given))
        finally:
            self._hold_memory(self._size)

    async def _dispatch(self, event: events.ClientEvent) -> None:
        match event:
            case events.SessionUpdate():
                self._update_session(event)
            case events.AudioAppend():
                pcm = self._input_audio.decode(event.audio, "audio")
                self._reserve(len(pcm))
                await self._input_audio.append(pcm)
            case events.AudioCommit():
                self._input_audio.commit()
            case events.AudioClear():
                self._input_audio.clear()
            case events.ItemCreate():
                await self._create_item(event)
            case events.ItemRetrieve():
                item = self._conversation.find(event.item_id, code="item_retrieve_invalid_item_id")
                self._send("conversation.item.retrieved", item=item.to_json(with_media=True))
            case events.ItemTruncate():
                self._truncate_item(event)
            case events.ItemDelete():
                item = self._conversation.find(event.item_id, code="item_delete_invalid_item_id")
                self._conversation.delete([item])
            case events.ResponseCreate():
                await self._create_response(event.response)
            case events.ResponseCancel():
                self._cancel_response(event.response_id)

    # The client's events.

    def _update_session(self, event: events.SessionUpdate) -> None:
        session = self._session.updated(event.session, self._service.engine, "session")
        if session.model and session.model not in self._model_names and not is_openai_name(session.model):
            reason = f"This session's model is {self._service.names[0]}; for another, connect again with ?model=NAME."
            raise ApiError(400, reason, "model")
        size = _PARSED_BYTES_PER_JSON_BYTE * len(to_json(session.model_dump()))
        self._reserve(size)
        self._session = session
        self._session_size = size
        self._input_audio.configure(session.audio.input)
        self._send_session("session.updated")

    async def _create_item(self, event: events.ItemCreate) -> None:
        item = event.item
        await self._load_item(item, "item")
        self._reserve(item.size)
        self._conversation.make_room(item)
        self._add_item(item, event.previous_item_id)
        if item.role == "user":
            self._input_audio.restart_idle_timer()  # a user who types is not idle

    def _truncate_item(self, event: events.ItemTruncate) -> None:
        item = self._conversation.find(event.item_id, code="item_truncate_invalid_item_id")
        index = event.content_index
        if not 0 <= index < len(item.content) or item.content[index].type != "output_audio":
            raise ApiError(400, "Only the assistant's audio can be truncated.", "item_id", "unsupported_content_type")
        part = item.content[index]
        length_ms = math.ceil(1000 * part.seconds)
        if not 0 <= event.audio_end_ms <= length_ms:
            raise RequestError(f"must be from 0 to the {length_ms} ms that the audio lasts", "audio_end_ms")

        unfinished = self.responder.active if item.status == "in_progress" else None
        if unfinished:
            self.responder.cancel(unfinished, "client_cancelled")
        part.truncate(event.audio_end_ms / 1000, complete=item.status == "completed")
        self._send("conversation.item.truncated", item_id=item.id, content_index=index, audio_end_ms=event.audio_end_ms)
        if unfinished:
            self._await_user(playback_seconds=0)

    async def _create_response(self, config: events.ResponseConfig) -> None:
        session = self._session.updated(config.session_changes(), self._service.engine, "response")
        items = self._conversation.items
        if config.input is not None:
            items = [
                await self._input_item(given, f"response.input[{index}]") for index, given in enumerate(config.input)
            ]
        self._reserve(self._session_size + _PARSED_BYTES_PER_JSON_BYTE * len(to_json(config.model_dump())))
        out_of_band = config.conversation == "none"
        self.responder.start(session, items, out_of_band, config.metadata)
        if not out_of_band:
            self._input_audio.stop_idle_timer()

    def _cancel_response(self, response_id: str | None) -> None:
        response = self.responder.active
        if response_id:
            response = next((each for each in self.responder.running if each.id == response_id), None)
        if not response:
            raise ApiError(400, "There is no active response to cancel.", code="response_cancel_not_active")
        self.responder.cancel(response, "client_cancelled")
        self._on_response_ended(response)

    # What the input audio and the responses report.

    def on_speech_started(self) -> None:
        detection = self._session.audio.input.turn_detection
        response = self.responder.active
        if response and detection and detection.interrupt_response:
            self._response_pending = False
            self.responder.cancel(response, "turn_detected")

    def on_partial_turn(self, part: ContentPart) -> None:
        if self._session.type == "realtime":
            self.responder.prefill(self._session, part)

    def on_turn_ended(self, item: ConversationItem, detected: bool) -> None:
        self._conversation.make_room(item)
        previous_item_id = self._conversation.items[-1].id if self._conversation.items else None
        self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_item_id)
        self._add_item(item)
        detection = self._session.audio.input.turn_detection
        if detected and detection and detection.create_response and self._session.type == "realtime":
            self._response_pending = True
            self._start_pending_response()

    def _on_response_ended(self, response: RealtimeResponse) -> None:
        if response.conversation:
            self._await_user(response.audio_seconds)

    def _await_user(self, playback_seconds: float) -> None:
        """It is the user's turn once the response has been played, unless one of the user's turns is unanswered."""
        self._input_audio.start_idle_timer(playback_seconds)
        self._start_pending_response()

    def _start_pending_response(self) -> None:
        if self._response_pending and not self.responder.active:
            self._response_pending = False
            self.responder.start(self._session, self._conversation.items)
            self._input_audio.stop_idle_timer()

    # Items.

    async def _input_item(self, given: Json, field: str) -> ConversationItem:
        if given.get("type") == "item_reference":
            return self._conversation.find(expect(given.get("id"), str, f"{field}.id"), f"{field}.id")
        item = parse(given, ConversationItem, field)
        await self._load_item(item, field)
        return item

    async def _load_item(self, item: ConversationItem, field: str) -> None:
        item.check(field)
        if any(part.type in ("input_image", "input_audio") for part in item.content):
            await asyncio.to_thread(self._load_media, item, field)

    def _load_media(self, item: ConversationItem, field: str) -> None:
        chat_parts = []
        for index, part in enumerate(item.content):
            part_field = f"{field}.content[{index}]"
            if part.type == "input_image":
                url = inline(expect(part.image_url, str, f"{part_field}.image_url"))
                part.set_image(self._service.media_reader.fetch(url))
            elif part.type == "input_audio" and (part.audio or not part.transcript):
                audio = expect(part.audio, str, f"{part_field}.audio")
                pcm = self._input_audio.decode(audio, f"{part_field}.audio")
                part.set_audio(pcm, self._session.audio.input.format.sample_rate)
            chat_parts.append(part.to_chat_part(part_field))
        # The media are decoded now, because one bad image in the conversation would fail every later response.
        self._service.prompt(Conversation([Message("user", chat_parts)]))

    def _add_item(self, item: ConversationItem, previous_item_id: str | None = None) -> None:
        self._conversation.add(item, previous_item_id)
        self._conversation.mark_done(item)
        self.transcriber.add(item, self._session)

    @property
    def _size(self) -> int:
        return self._session_size + self._conversation.size + self._input_audio.size

    def _reserve(self, size: int) -> None:
        if not self._hold_memory(self._size + size):
            message = "The server has no memory left for this session (--request-memory-bytes); delete items or retry."
            raise ApiError(503, message, code="server_overloaded")

    def _send_session(self, event_type: str) -> None:
        identity = {"id": self._session_id, "object": "realtime.session", "model": self._service.names[0]}
        self._send(event_type, session=identity | self._session.to_json())
