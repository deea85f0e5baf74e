"""OpenAI's audio transcriptions and translations, as questions to a model that hears.

It gives no times. So a recording is cut where it is quiet, and each piece's words get the times of that piece.
"""

import statistics
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio import subtitles
from moonlet.entrypoints.api.audio.names import AnyModel
from moonlet.entrypoints.api.audio.questions import bounded, language_name, question, token_usage
from moonlet.entrypoints.api.dialects.fields import GenerationRequest, finite
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import scratch, stop_if_abandoned
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, event
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.events import Event, Finish, Reply, Text, fold
from moonlet.inputs.media.pauses import cut_at_pauses
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.sound_files import wav_file
from moonlet.inputs.media.vad import RATE, VoiceDetector

_PIECE_SECONDS = 30
_CUE_SECONDS, _CUE_PAUSE = 10, 0.5  # where times are asked for, pieces are as short as subtitles


class TranscriptionRequest(GenerationRequest):
    translates: ClassVar[bool] = False

    model: AnyModel = None
    file: bytes
    language: str = ""
    prompt: str = ""
    temperature: float | None = 0
    max_completion_tokens: int | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"  # type: ignore[assignment]
    granularity: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")


class TranslationRequest(TranscriptionRequest):
    translates = True


@dataclass
class _Segment:
    file: bytes
    seconds: float  # of the file
    start: float = 0  # of what is heard in it, by the recording's clock
    end: float = 0
    speech: float = 1  # the detector's highest probability


async def create(service: Service, request: TranscriptionRequest) -> Response:
    engine, transcript = service.engine, _Transcript(request)
    params = request.model_copy(update={"response_format": None}).sampling(
        max_tokens=request.max_completion_tokens, logprobs=0 if request.response_format == "verbose_json" else None
    )

    def ask(segment: _Segment) -> Request:
        asked = question(Media("audio", segment.file, "file"), request.language, request.prompt, request.translates)
        whole = segment.file is request.file
        return service.request(asked, params if whole else bounded(params, segment.seconds), request.cache_salt)

    def requests() -> list[Request]:
        if "audio" not in engine.prompter.slots:
            raise RequestError("this model cannot hear", "file")
        transcript.duration, transcript.segments = _cut(service.media_reader, request)
        return [ask(segment) for segment in transcript.segments]

    return await service.respond(requests, transcript, request.stream)


def _cut(reader: MediaReader, request: TranscriptionRequest) -> tuple[float, list[_Segment]]:
    """The recording's length, and its pieces."""
    with scratch() as keep:
        try:
            if (samples := reader.audio(request.file, RATE)) is None:
                raise RequestError("the file has no sound track")
        except RequestError as error:
            raise error.at("file") from None
        duration, timed = len(samples) / RATE, request.response_format not in ("json", "text")
        if duration <= _PIECE_SECONDS and not timed:
            return duration, [_Segment(request.file, duration)]

        segments = []
        longest, pause = (_CUE_SECONDS, _CUE_PAUSE) if timed else (_PIECE_SECONDS, None)
        for span, heard in cut_at_pauses(samples, RATE, longest, pause):
            stop_if_abandoned()
            pcm = np.rint(samples[span] * 32768).clip(-32768, 32767).astype("<i2")
            segment = _Segment(wav_file(pcm.tobytes(), RATE), len(pcm) / RATE, heard.start / RATE, heard.stop / RATE)
            if request.response_format == "verbose_json":
                segment.speech = max(VoiceDetector()(samples[span]), default=0)
            segments.append(segment)
            keep(len(segment.file))
    return duration, segments


class _Transcript:
    """The pieces are heard at once, and their words are sent in order."""

    def __init__(self, request: TranscriptionRequest) -> None:
        self._request, self.duration, self.segments = request, 0.0, list[_Segment]()
        self._events: dict[int, list[Event]] = {}
        self._turn = self._sent = 0  # the piece being sent, and how many of its events have been
        self._last = self._before = ""  # the text last sent; and the same if it was of an earlier piece

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        self._events.setdefault(index, []).extend(events)
        while new := self._events.get(self._turn, [])[self._sent :]:
            self._sent += len(new)
            if text := "".join(each.text for each in new if isinstance(each, Text)):
                yield event({"type": "transcript.text.delta", "delta": _gap(self._before, text) + text})
                self._before, self._last = "", text
            if isinstance(new[-1], Finish):
                self._turn, self._sent, self._before = self._turn + 1, 0, self._last

    def end(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield event(error.openai())
        else:
            replies = [fold(events) for _, events in sorted(self._events.items())]
            yield event({"type": "transcript.text.done", "text": _joined(replies), "usage": token_usage(replies)})
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str:
        request, folded = self._request, [fold(events) for events in replies]
        said = [(segment, reply) for segment, reply in zip(self.segments, folded, strict=True) if reply.text.strip()]
        match request.response_format:
            case "text":
                return _joined(folded)
            case "json":
                return {"text": _joined(folded), "usage": token_usage(folded)}
            case "srt" | "vtt" as format:
                cues = [subtitles.Cue(segment.start, segment.end, reply.text) for segment, reply in said]
                return subtitles.srt(cues) if format == "srt" else subtitles.vtt(cues)
        language = "English" if request.translates else language_name(request.language) or request.language
        return {
            "task": "translate" if request.translates else "transcribe",
            "language": language.lower() or "unknown",
            "duration": self.duration,
            "text": _joined(folded),
            "segments": [{"id": number} | self._verbose(*pair) for number, pair in enumerate(said)],
            "usage": {"type": "duration", "seconds": self.duration},
        }

    def _verbose(self, segment: _Segment, reply: Reply) -> Json:
        return {
            "seek": round(100 * segment.start),  # in Whisper's frames
            "start": segment.start,
            "end": segment.end,
            "text": reply.text,
            "tokens": reply.token_ids,
            "temperature": self._request.temperature,
            "avg_logprob": finite(statistics.fmean(score.value for score in reply.logprobs)),
            "compression_ratio": len(data := reply.text.encode()) / len(zlib.compress(data)),
            "no_speech_prob": 1 - segment.speech,
        }


def _joined(replies: Sequence[Reply]) -> str:
    texts = [reply.text for reply in replies if reply.text]
    return "".join(_gap(before, text) + text for before, text in zip(["", *texts], texts, strict=False))


def _gap(before: str, after: str) -> str:
    """A space between two pieces, unless there is one or they are in a script without them."""
    if not before or before[-1].isspace() or after[0].isspace():
        return ""
    unspaced = unicodedata.east_asian_width(before[-1]) in "WF" and "HANGUL" not in unicodedata.name(before[-1], "")
    return "" if unspaced else " "
