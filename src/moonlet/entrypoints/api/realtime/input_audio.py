"""Turns the audio that a client appends into the user's turns."""

import asyncio
import math
import time
from typing import Protocol

from moonlet.common.errors import RequestError
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import take_async
from moonlet.entrypoints.api.realtime.audio_buffer import InputAudioBuffer
from moonlet.entrypoints.api.realtime.items import ContentPart, ConversationItem, from_base64, new_id
from moonlet.entrypoints.api.realtime.outbox import SendEvent
from moonlet.entrypoints.api.realtime.session import AudioInputConfig, TurnDetection
from moonlet.entrypoints.api.realtime.turn_detection import IdleTimer, TurnDetector
from moonlet.inputs.media.noise import NoiseReducer

MAX_SECONDS = 600  # of audio in the buffer
_MIN_TURN_MS = 100  # as at OpenAI
_KEPT_QUIET_MS = 15_000  # are kept while no speech is detected, for a client that commits all the same
_WINDOW_MARGIN_MS = 8  # covers what resampling and a window's last mel frame look ahead, and is under one more frame
_INLINE_BYTES = 12_000  # less is processed sooner than a thread could be woken
_WORKING_BYTES_PER_BYTE = 8  # for the copies of the audio that filtering and detection make


class TurnHandler(Protocol):
    def on_speech_started(self) -> None: ...

    def on_partial_turn(self, part: ContentPart) -> None:
        """A turn has begun, or another of the audio encoder's windows in it is complete."""

    def on_turn_ended(self, item: ConversationItem, detected: bool) -> None: ...


class InputAudioProcessor:
    def __init__(self, engine: Engine, send: SendEvent, handler: TurnHandler, config: AudioInputConfig) -> None:
        self._send = send
        self._handler = handler
        self._config = config
        self._model_hears = "audio" in engine.prompter.slots and not engine.settings.model.language_model_only
        self._encoder_window_ms = round(1000 * engine.prompter.audio_window)
        self._max_seconds = min(MAX_SECONDS, engine.settings.media.max_audio_seconds)

        self._buffer = InputAudioBuffer(config.format)
        self._noise_reducer: NoiseReducer | None = None  # these two are made when audio comes
        self._turn_detector: TurnDetector | None = None
        self._idle_timer = IdleTimer()
        self._speech_item_id: str | None = None  # of the turn in which speech has been detected
        self._reported_windows = -1  # of this turn. 0 means that only its beginning has been reported
        self.heard_at = -math.inf  # when audio last came that is part of a turn, by `time.monotonic`

    @property
    def size(self) -> int:
        return self._buffer.size

    def configure(self, config: AudioInputConfig) -> None:
        if (config.noise_reduction, config.format) != (self._config.noise_reduction, self._config.format):
            self._flush_noise_reducer()
            self._noise_reducer = None
        if config.format != self._config.format:
            # Audio of another format cannot be joined to what is in the buffer.
            self._discard()
            self._buffer = InputAudioBuffer(config.format, self._buffer.end_ms)
            self._turn_detector = None
        if not config.turn_detection:
            self._turn_detector = None
            self._speech_item_id = None
        # Time that passed under another timeout, or under none, does not count against the user.
        if _idle_timeout_ms(config) != _idle_timeout_ms(self._config):
            self.restart_idle_timer()
        self._config = config

    def decode(self, audio: str, field: str) -> bytes:
        """Turn base64 in the session's input format into 16-bit samples."""
        data = from_base64(audio, field)
        if not self._model_hears:
            raise RequestError("this model cannot hear", field)
        return self._buffer.decode(data)

    def start_idle_timer(self, playback_seconds: float) -> None:
        self._idle_timer.start(self._buffer.end_ms + round(1000 * playback_seconds))

    def restart_idle_timer(self) -> None:
        self._idle_timer.restart(self._buffer.end_ms)

    def stop_idle_timer(self) -> None:
        self._idle_timer.stop()

    async def append(self, pcm: bytes) -> None:
        detection = self._config.turn_detection
        self._make_room(seconds=len(pcm) / 2 / self._buffer.rate)
        if detection or self._config.noise_reduction:
            await take_async(_WORKING_BYTES_PER_BYTE * len(pcm))
        pcm = self._buffer.whole_samples(pcm)
        if len(pcm) <= _INLINE_BYTES:
            pcm, probabilities = self._analyze(pcm)
        else:
            pcm, probabilities = await asyncio.to_thread(self._analyze, pcm)
        self._buffer.append(pcm)
        if detection:
            self._detect_turns(probabilities, detection)
        if self._speech_item_id or not detection:
            self.heard_at = time.monotonic()
            self._report_windows()

    def commit(self) -> None:
        self._flush_noise_reducer()
        buffered_ms = round(1000 * self._buffer.seconds)
        if buffered_ms < _MIN_TURN_MS:
            message = f"The audio buffer holds {buffered_ms} ms, and a turn needs {_MIN_TURN_MS} at least."
            raise ApiError(400, message, code="input_audio_buffer_commit_empty")
        self._handler.on_turn_ended(self._take_turn(), detected=False)

    def clear(self) -> None:
        self._discard()
        self._send("input_audio_buffer.cleared")

    def _make_room(self, seconds: float) -> None:
        buffer = self._buffer
        if self._config.turn_detection and not self._speech_item_id:
            half_the_limit_ms = 500 * self._max_seconds
            buffer.take(buffer.end_ms - min(_KEPT_QUIET_MS, half_the_limit_ms))
        if buffer.seconds + seconds <= self._max_seconds:
            return
        if not self._speech_item_id or seconds > self._max_seconds:
            message = f"The audio buffer holds at most {self._max_seconds} seconds; commit or clear it."
            raise ApiError(400, message, "audio", "input_audio_buffer_full")
        self._stop_speech(buffer.end_ms)  # otherwise the silence that ends the turn could never come in

    def _analyze(self, pcm: bytes) -> tuple[bytes, list[float]]:
        """Return the audio after noise reduction, and the probability of speech in each of its frames."""
        reduction = self._config.noise_reduction
        if reduction and reduction.decibels:
            self._noise_reducer = self._noise_reducer or NoiseReducer(self._buffer.rate, reduction.decibels)
            pcm = self._noise_reducer.filter(pcm)
        if not self._config.turn_detection:
            return pcm, []
        self._turn_detector = self._turn_detector or TurnDetector(self._buffer.rate, self._buffer.end_ms)
        return pcm, self._turn_detector.probabilities(pcm)

    def _flush_noise_reducer(self) -> None:
        if not self._noise_reducer:
            return
        pcm = self._noise_reducer.flush()
        self._buffer.append(pcm)
        if self._turn_detector:
            self._turn_detector.skip(pcm)

    def _detect_turns(self, probabilities: list[float], config: TurnDetection) -> None:
        assert self._turn_detector
        for boundary in self._turn_detector.boundaries(probabilities, config):
            if boundary.is_start:
                self._start_speech(boundary.time_ms)
            else:
                self._stop_speech(boundary.time_ms)
        if not self._speech_item_id and self._idle_timer.has_expired(self._buffer.end_ms, config.idle_timeout_ms):
            self._time_out()

    def _start_speech(self, start_ms: int) -> None:
        self._buffer.take(start_ms)
        self._speech_item_id = new_id("item")
        self._send(
            "input_audio_buffer.speech_started", audio_start_ms=self._buffer.start_ms, item_id=self._speech_item_id
        )
        self._handler.on_speech_started()

    def _stop_speech(self, end_ms: int) -> None:
        self._send("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=self._speech_item_id)
        item = self._take_turn(max(end_ms, self._buffer.start_ms + _MIN_TURN_MS))
        self._handler.on_turn_ended(item, detected=True)

    def _time_out(self) -> None:
        """Commit the user's silence as a turn, so that the model can ask whether anyone is there."""
        self._buffer.take(self._idle_timer.started_at_ms)
        times = {"audio_start_ms": self._buffer.start_ms, "audio_end_ms": self._buffer.end_ms}
        item = self._take_turn()
        self._send("input_audio_buffer.timeout_triggered", **times, item_id=item.id)
        self._handler.on_turn_ended(item, detected=True)

    def _take_turn(self, until_ms: int | None = None) -> ConversationItem:
        part = ContentPart.of_audio(self._buffer.take(until_ms), self._buffer.rate)
        item = ConversationItem(id=self._speech_item_id or new_id("item"), role="user", content=[part])
        self._reset_turn()
        self._idle_timer.stop()
        return item

    def _discard(self) -> None:
        self._flush_noise_reducer()
        self._buffer.take()
        self._reset_turn()
        self.restart_idle_timer()

    def _reset_turn(self) -> None:
        self._speech_item_id = None
        self._reported_windows = -1
        if self._turn_detector:
            self._turn_detector.end_turn()

    def _report_windows(self) -> None:
        window_ms = self._encoder_window_ms
        usable_ms = max(0, int(1000 * self._buffer.seconds) - _WINDOW_MARGIN_MS)
        num_windows = usable_ms // window_ms if window_ms else 0
        if num_windows <= self._reported_windows:
            return
        self._reported_windows = num_windows
        part = ContentPart(type="input_audio")
        if num_windows:
            part.set_audio(self._buffer.peek(num_windows * window_ms + _WINDOW_MARGIN_MS), self._buffer.rate)
        self._handler.on_partial_turn(part)


def _idle_timeout_ms(config: AudioInputConfig) -> int | None:
    return config.turn_detection.idle_timeout_ms if config.turn_detection else None
