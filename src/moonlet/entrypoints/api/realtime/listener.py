"""Turns the audio that a client appends into turns of the conversation."""

import asyncio
from typing import Protocol

from moonlet.common.errors import RequestError
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import take_async
from moonlet.entrypoints.api.realtime.items import Item, Part, new_id
from moonlet.entrypoints.api.realtime.microphone import Microphone, TurnFinder
from moonlet.entrypoints.api.realtime.outbox import Send
from moonlet.entrypoints.api.realtime.session import AudioInput, TurnDetection

MAX_SECONDS = 600  # in the buffer
_SHORTEST_MS = 100  # of a turn, as at OpenAI
_QUIET_MS = 15_000  # are kept while no speech is detected, for a client that commits all the same
_WINDOW_MARGIN_MS = 8  # what resampling and a window's last mel frame look ahead, and less than another frame
_INLINE_BYTES = 48_000  # less is judged sooner than a thread could be woken


class Turns(Protocol):
    def speech_started(self) -> None: ...

    def heard_so_far(self, part: Part) -> None:
        """A turn has begun, or another of the encoder's windows in it is whole."""

    def turn_ended(self, item: Item, detected: bool) -> None: ...


class Listener:
    def __init__(self, engine: Engine, send: Send, turns: Turns, settings: AudioInput) -> None:
        self._send, self._turns = send, turns
        self._hears = "audio" in engine.prompter.slots and not engine.settings.model.language_model_only
        self._window_ms = round(1000 * engine.prompter.audio_window)
        self._max_seconds = min(MAX_SECONDS, engine.settings.media.max_audio_seconds)
        self._rule, self._microphone = settings.turn_detection, Microphone(settings.format)
        self._finder: TurnFinder | None = None
        self._item_id: str | None = None  # of the turn in which speech has been detected
        self._windows = -1  # of this turn that have been reported
        self._quiet_since: int | None = None  # when the last reply had been played

    @property
    def size(self) -> int:
        return self._microphone.size

    def configure(self, settings: AudioInput) -> None:
        """Sound of another format cannot be joined to what is in the buffer, which is then dropped."""
        if settings.format != self._microphone.format:
            self._take()
            self._microphone, self._finder = Microphone(settings.format, self._microphone.now), None
        if not settings.turn_detection:
            self._finder = self._item_id = None
        self._rule = settings.turn_detection

    def decoded(self, data: bytes, field: str) -> bytes:
        if not self._hears:
            raise RequestError("this model cannot hear", field)
        return self._microphone.decoded(data)

    def expect_speech(self, after: float | None) -> None:
        """A reply has ended, and takes so many seconds to play. None: one has begun."""
        self._quiet_since = None if after is None else self._microphone.now + round(1000 * after)

    async def append(self, pcm: bytes) -> None:
        microphone, rule = self._microphone, self._rule
        if rule and not self._item_id:
            microphone.take(microphone.now - min(_QUIET_MS, 500 * self._max_seconds))
        if microphone.seconds + (seconds := len(pcm) / 2 / microphone.rate) > self._max_seconds:
            if not self._item_id or seconds > self._max_seconds:
                message = f"The audio buffer holds at most {self._max_seconds} seconds; commit or clear it."
                raise ApiError(400, message, "audio", "input_audio_buffer_full")
            self._stop_speech(microphone.now)  # or the silence that ends the turn could never come in
        if rule:
            await self._detect(pcm, rule)
        else:
            microphone.append(pcm)
        if self._item_id or not rule:
            self._report_windows()

    def commit(self) -> None:
        if (held := round(1000 * self._microphone.seconds)) < _SHORTEST_MS:
            message = f"The audio buffer holds {held} ms, and a turn needs {_SHORTEST_MS} at least."
            raise ApiError(400, message, code="input_audio_buffer_commit_empty")
        self._turns.turn_ended(self._take(), detected=False)

    def clear(self) -> None:
        self._take()
        self._send("input_audio_buffer.cleared")

    async def _detect(self, pcm: bytes, rule: TurnDetection) -> None:
        microphone = self._microphone
        finder = self._finder = self._finder or TurnFinder(microphone.rate, microphone.now)
        await take_async(8 * len(pcm))
        pcm = microphone.append(pcm)
        small = len(pcm) <= _INLINE_BYTES
        probabilities = finder.probabilities(pcm) if small else await asyncio.to_thread(finder.probabilities, pcm)
        for edge in finder.edges(probabilities, rule):
            (self._start_speech if edge.speaking else self._stop_speech)(edge.at)
        since, timeout = self._quiet_since, rule.idle_timeout_ms
        if timeout and since is not None and not self._item_id and microphone.now >= since + timeout:
            microphone.take(since)
            times = {"audio_start_ms": microphone.start, "audio_end_ms": microphone.now}
            self._send("input_audio_buffer.timeout_triggered", **times, item_id=(item := self._take()).id)
            self._turns.turn_ended(item, detected=True)

    def _start_speech(self, at: int) -> None:
        self._microphone.take(at)
        self._item_id = new_id("item")
        self._send("input_audio_buffer.speech_started", audio_start_ms=self._microphone.start, item_id=self._item_id)
        self._turns.speech_started()

    def _stop_speech(self, at: int) -> None:
        self._send("input_audio_buffer.speech_stopped", audio_end_ms=at, item_id=self._item_id)
        self._turns.turn_ended(self._take(max(at, self._microphone.start + _SHORTEST_MS)), detected=True)

    def _take(self, until: int | None = None) -> Item:
        part = Part(type="input_audio").keep_sound(self._microphone.take(until), self._microphone.rate)
        item = Item(id=self._item_id or new_id("item"), role="user", content=[part])
        self._item_id, self._windows, self._quiet_since = None, -1, None
        if self._finder:
            self._finder.end_turn()
        return item

    def _report_windows(self) -> None:
        microphone, window = self._microphone, self._window_ms
        held = int(1000 * microphone.seconds) - _WINDOW_MARGIN_MS
        if (windows := max(0, held) // window if window else 0) > self._windows:
            self._windows, part = windows, Part(type="input_audio")
            if windows:
                part.keep_sound(microphone.peek(windows * window + _WINDOW_MARGIN_MS), microphone.rate)
            self._turns.heard_so_far(part)
