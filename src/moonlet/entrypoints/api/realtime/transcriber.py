"""Writes down what the user has said, a turn at a time."""

import asyncio
from contextlib import aclosing

from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.api.audio.questions import bounded, question, token_usage
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.history import History
from moonlet.entrypoints.api.realtime.items import Item
from moonlet.entrypoints.api.realtime.outbox import Send
from moonlet.entrypoints.api.realtime.responder import Responder
from moonlet.entrypoints.api.realtime.response import error_fields
from moonlet.entrypoints.api.realtime.session import Session, Transcription
from moonlet.entrypoints.api.service import Service
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.events import Event, Text, fold

_EVENTS = "conversation.item.input_audio_transcription"
_COMMIT_SECONDS = 0.05  # within which a client that commits a turn also asks for its reply


class Transcriber:
    def __init__(self, service: Service, send: Send, history: History, responder: Responder) -> None:
        self._service, self._send, self._history, self._responder = service, send, history, responder
        self._waiting: dict[str, tuple[Transcription, str]] = {}  # by item, with the cache's salt
        self._woken = asyncio.Event()

    def add(self, item: Item, session: Session) -> None:
        if (wanted := session.audio.input.transcription) and any(part.seconds for part in item.content):
            self._waiting = {id: job for id, job in self._waiting.items() if self._history.has(id)}
            self._waiting[item.id] = wanted, session.cache_salt or ""
            self._woken.set()

    async def run(self) -> None:
        while await self._woken.wait():
            self._woken.clear()
            # A transcript has a prompt of its own, as long as the turn, which would delay the reply's first sound.
            await asyncio.sleep(_COMMIT_SECONDS)
            if response := self._responder.current:
                await response.begun.wait()
            while self._waiting:
                wanted, salt = self._waiting.pop(id := next(iter(self._waiting)))
                if self._history.has(id):
                    await self._transcribe_parts(self._history.find(id), wanted, salt)

    async def _transcribe_parts(self, item: Item, wanted: Transcription, salt: str) -> None:
        for index, part in enumerate(item.content):
            if part.seconds:
                try:
                    with self._service.budget.request():
                        await self._transcribe(item, index, wanted, salt)
                except Exception as error:
                    fields = error_fields(ApiError.of(error))
                    self._send(f"{_EVENTS}.failed", item_id=item.id, content_index=index, error=fields)

    async def _transcribe(self, item: Item, index: int, wanted: Transcription, salt: str) -> None:
        service, part, where = self._service, item.content[index], {"item_id": item.id, "content_index": index}
        audio = part.content(item.id)
        assert isinstance(audio, Media)
        conversation = question(audio, wanted.language or "", wanted.prompt or "")
        params = bounded(SamplingParams(temperature=0), part.seconds)
        replies = await service.prepare(lambda: [service.request(conversation, params, salt)])
        events: list[Event] = []
        async with aclosing(service.steps(replies)) as steps:
            async for ready in steps:
                events += (new := [event for _, step in ready for event in step])
                if text := "".join(event.text for event in new if isinstance(event, Text)):
                    self._send(f"{_EVENTS}.delta", **where, delta=text)
        reply = fold(events)
        part.transcript = reply.text
        self._send(f"{_EVENTS}.completed", **where, transcript=reply.text, usage=token_usage([reply]))
