"""Transcribes the user's turns, one at a time, in a session that asks for it."""

import asyncio
from contextlib import aclosing

from moonlet.common.sampling import SamplingParams
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio import transcription
from moonlet.entrypoints.api.memory import scratch
from moonlet.entrypoints.api.realtime.conversation import RealtimeConversation
from moonlet.entrypoints.api.realtime.items import ContentPart, ConversationItem
from moonlet.entrypoints.api.realtime.outbox import SendEvent, error_object
from moonlet.entrypoints.api.realtime.responder import Responder
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.events import Event, fold
from moonlet.inputs.media import vad
from moonlet.inputs.media.silence import is_silent

_EVENT_PREFIX = "conversation.item.input_audio_transcription"
_COMMIT_SECONDS = 0.05  # a client that commits a turn asks for its response within this time


class InputTranscriber:
    def __init__(
        self, service: Service, send: SendEvent, conversation: RealtimeConversation, responder: Responder
    ) -> None:
        self._service = service
        self._send = send
        self._conversation = conversation
        self._responder = responder
        self._waiting: dict[str, Session] = {}  # by the item's id: the session as it was when the item came
        self._has_work = asyncio.Event()

    @property
    def busy(self) -> bool:
        return self._has_work.is_set()

    def add(self, item: ConversationItem, session: Session) -> None:
        if not session.audio.input.transcription or not any(part.seconds for part in item.content):
            return
        # Deleted items are forgotten, so that the conversation's limit bounds this queue too.
        self._waiting = {item_id: old for item_id, old in self._waiting.items() if self._conversation.has(item_id)}
        self._waiting[item.id] = _transcription_settings(session)
        self._has_work.set()

    async def run(self) -> None:
        while await self._has_work.wait():
            # A transcription has a prompt of its own, as long as the turn, which would delay the reply's first audio.
            await asyncio.sleep(_COMMIT_SECONDS)
            if response := self._responder.active:
                await response.output_started.wait()
            while self._waiting:
                item_id = next(iter(self._waiting))
                session = self._waiting.pop(item_id)
                if self._conversation.has(item_id):
                    await self._transcribe_item(self._conversation.find(item_id), session)
            self._has_work.clear()

    async def _transcribe_item(self, item: ConversationItem, session: Session) -> None:
        for index, part in enumerate(item.content):
            if not part.seconds:
                continue
            try:
                with self._service.budget.request(current_tenant()):
                    await self._transcribe_part(item, index, session)
            except Exception as error:
                self._send(f"{_EVENT_PREFIX}.failed", item_id=item.id, content_index=index, error=error_object(error))

    async def _transcribe_part(self, item: ConversationItem, index: int, session: Session) -> None:
        part = item.content[index]
        ids = {"item_id": item.id, "content_index": index}
        tokenizer = self._service.engine.tokenizer
        replies = await self._service.prepare(lambda: self._requests(part, item.id, session))

        events: list[Event] = []
        deltas = transcription.TextDeltas(tokenizer, with_logprobs=bool(session.include))
        async with aclosing(self._service.steps(replies)) as steps:
            async for ready in steps:
                new_events = [event for _, step in ready for event in step]
                events += new_events
                if delta := deltas.of(new_events):
                    self._send(f"{_EVENT_PREFIX}.delta", **ids, **delta)

        folded = [fold(events)] if events else []  # silence has no reply
        part.transcript = "".join(reply.text for reply in folded)
        result: Json = {"transcript": part.transcript, "usage": transcription.token_usage(folded)}
        if session.include:
            result["logprobs"] = transcription.logprobs(tokenizer, events)
        self._send(f"{_EVENT_PREFIX}.completed", **ids, **result)

    def _requests(self, part: ContentPart, item_id: str, session: Session) -> list[Request]:
        audio = part.to_chat_part(item_id)
        assert isinstance(audio, Media) and session.audio.input.transcription
        with scratch():
            samples = self._service.media_reader.audio(audio.source, vad.SAMPLE_RATE)
            if samples is None or is_silent(samples):
                return []
        conversation = transcription.conversation(audio, session.audio.input.transcription.hints())
        params = SamplingParams(temperature=0, logprobs=0 if session.include else None)
        params = transcription.with_token_limit(params, part.seconds)
        return [self._service.request(conversation, params, session.cache_salt or "")]


def _transcription_settings(session: Session) -> Session:
    """Return the session without its instructions and tools, which may be large and would be kept for each item."""
    return session.model_copy(update={"instructions": "", "tools": []})
