"""OpenAI's audio transcriptions and translations, answered by a chat model that hears.

The model gives no times. So a recording is cut where it is quiet, and each segment's words get the times of its sound.
"""

import statistics
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import PromptTooLarge, RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio import subtitles, transcription
from moonlet.entrypoints.api.audio.forms import ListOrOne
from moonlet.entrypoints.api.audio.segments import AudioSegment, SegmentedAudio, segment_audio
from moonlet.entrypoints.api.dialects.base import Harmless, Unsupported
from moonlet.entrypoints.api.dialects.fields import GenerationRequest, finite
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, event
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.events import Event, Finish, Reply, fold
from moonlet.inputs.chat.tokenizer import Tokenizer

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_NO_SPEAKERS = Unsupported("speakers are not told apart")
_AUTOMATIC_CHUNKS = Unsupported(
    'the server chooses where to cut a recording, so this must be "auto"', "auto", {"type": "server_vad"}
)


class TranscriptionRequest(GenerationRequest):
    default_target_language: ClassVar[str] = ""

    file: bytes
    language: str = ""
    languages: Annotated[transcription.Languages, ListOrOne] = []
    keywords: Annotated[transcription.Keywords, ListOrOne] = []
    prompt: str = ""
    temperature: float | None = 0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"  # type: ignore[assignment]
    include: Annotated[list[Literal["logprobs"]], ListOrOne] = []
    timestamp_granularities: Annotated[Any, Unsupported("only segments have times", ["segment"], "segment")] = None
    chunking_strategy: Annotated[Any, _AUTOMATIC_CHUNKS] = None
    known_speaker_names: Annotated[Any, _NO_SPEAKERS] = None
    known_speaker_references: Annotated[Any, _NO_SPEAKERS] = None

    # These are vLLM's.
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)  # its other name on the text routes
    to_language: str = ""
    hotwords: str = ""
    n: Annotated[Any, Unsupported("a recording gets one transcript", 1)] = None
    use_beam_search: Annotated[Any, Unsupported("beam search is not supported")] = None
    length_penalty: Annotated[Any, Unsupported("beam search is not supported", 1)] = None
    vllm_xargs: Annotated[Any, Unsupported("this server has no extensions to pass them to")] = None
    stream_include_usage: Harmless = None  # a stream's last event always has the usage
    stream_continuous_usage_stats: Annotated[Any, Unsupported("only a stream's last event has the usage")] = None

    def check(self) -> None:
        if self.stream and self.response_format in _TIMED_FORMATS:
            raise RequestError(f"a stream has no times, so it cannot be {self.response_format}", "stream")
        if self.include and not self.stream and self.response_format != "json":
            raise RequestError("logprobs need a stream or the response_format json", "include")

    def hints(self) -> transcription.Hints:
        keywords = [*self.keywords, self.hotwords] if self.hotwords else self.keywords
        return transcription.Hints([self.language, *self.languages], keywords, self.prompt)

    @property
    def translate_to(self) -> str | None:
        """The name of the language to translate into, if any."""
        target = transcription.language_name(self.to_language or self.default_target_language)
        if not self.default_target_language and self.hints().language_names == [target]:
            return None
        return target or None


class TranslationRequest(TranscriptionRequest):
    default_target_language = "en"


async def create(service: Service, request: TranscriptionRequest) -> Response:
    request.check()
    if "audio" not in service.engine.prompter.slots:
        raise RequestError("this model cannot hear", "file")
    verbose = request.response_format == "verbose_json"
    # In the other dialects, `response_format` asks for structured output.
    params = request.model_copy(update={"response_format": None}).sampling(
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=0 if verbose or request.include else None,
    )
    translator = TranscriptionTranslator(request, service.engine.tokenizer)

    def segment_request(segment: AudioSegment) -> Request:
        audio = Media("audio", segment.file, "file")
        conversation = transcription.conversation(audio, request.hints(), request.translate_to)
        limited = transcription.with_token_limit(params, segment.seconds)
        try:
            return service.request(conversation, limited, request.cache_salt)
        except PromptTooLarge as error:
            raise error.with_field("prompt" if request.prompt else "file") from None

    def requests() -> list[Request]:
        timed = request.response_format in _TIMED_FORMATS
        translator.audio = segment_audio(service.media_reader, request.file, timed, with_probabilities=verbose)
        return [segment_request(segment) for segment in translator.audio.segments]

    return await service.respond(requests, translator, request.stream)


class TranscriptionTranslator:
    """Each segment has one reply. They are generated together, and a stream sends their text in order."""

    def __init__(self, request: TranscriptionRequest, tokenizer: Tokenizer) -> None:
        self.audio = SegmentedAudio(0, [])  # it is set once the file has been decoded
        self._request = request
        self._tokenizer = tokenizer
        self._deltas = transcription.TextDeltas(tokenizer, with_logprobs=bool(request.include))
        self._events: dict[int, list[Event]] = {}  # by segment
        self._current = 0  # the segment whose text is being sent
        self._num_sent = 0  # of that segment's events
        self._last_delta = ""
        self._at_segment_start = True

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        self._events.setdefault(index, []).extend(events)
        while unsent := self._events.get(self._current, [])[self._num_sent :]:
            self._num_sent += len(unsent)
            if fields := self._deltas.of(unsent):
                if self._at_segment_start:
                    fields["delta"] = _separator(self._last_delta, fields["delta"]) + fields["delta"]
                self._last_delta = fields["delta"]
                self._at_segment_start = False
                yield event({"type": "transcript.text.delta", **fields})
            if isinstance(unsent[-1], Finish):
                self._current += 1
                self._num_sent = 0
                self._at_segment_start = True

    def keep_alive(self) -> str:
        return event({"type": "transcript.text.delta", "delta": ""})

    def end(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield event(error.openai())
        else:
            replies = [self._events[index] for index in sorted(self._events)]
            yield event({"type": "transcript.text.done", **self._json(replies)})
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str:
        response_format = self._request.response_format
        if response_format == "json":
            return self._json(replies)
        folded = [fold(events) for events in replies]
        if response_format == "text":
            return _joined(folded)
        spoken = [pair for pair in zip(self.audio.segments, folded, strict=True) if pair[1].text.strip()]
        if response_format == "verbose_json":
            return self._verbose_json(_joined(folded), spoken)
        cues = [subtitles.Cue(segment.start, segment.end, reply.text) for segment, reply in spoken]
        return subtitles.srt(cues) if response_format == "srt" else subtitles.vtt(cues)

    def _json(self, replies: Sequence[Sequence[Event]]) -> Json:
        folded = [fold(events) for events in replies]
        fields: Json = {"text": _joined(folded), "usage": transcription.token_usage(folded)}
        if self._request.include:
            all_events = [each for events in replies for each in events]
            fields["logprobs"] = transcription.logprobs(self._tokenizer, all_events)
        return fields

    def _verbose_json(self, text: str, spoken: Sequence[tuple[AudioSegment, Reply]]) -> Json:
        target = self._request.translate_to
        given = self._request.hints().language_names
        language = target or (given[0] if len(given) == 1 else "unknown")
        return {
            "task": "translate" if target else "transcribe",
            "language": language.lower(),
            "duration": self.audio.seconds,
            "text": text,
            "segments": [self._verbose_segment(index, *pair) for index, pair in enumerate(spoken)],
            "usage": {"type": "duration", "seconds": self.audio.seconds},
        }

    def _verbose_segment(self, index: int, segment: AudioSegment, reply: Reply) -> Json:
        assert segment.speech_probability is not None
        encoded = reply.text.encode()
        return {
            "id": index,
            "seek": round(100 * segment.start),  # in Whisper's frames of 10 ms
            "start": segment.start,
            "end": segment.end,
            "text": reply.text,
            "tokens": reply.token_ids,
            "temperature": self._request.temperature,
            "avg_logprob": finite(statistics.fmean(score.value for score in reply.logprobs)),
            "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
            "no_speech_prob": 1 - segment.speech_probability,
        }


def _joined(replies: Sequence[Reply]) -> str:
    texts = [reply.text for reply in replies if reply.text]
    return "".join(_separator(before, text) + text for before, text in pairwise(["", *texts]))


def _separator(before: str, after: str) -> str:
    """Two segments get a space between them, unless they have one or are in a script that is written without."""
    if not before or before[-1].isspace() or after[0].isspace():
        return ""
    is_wide = unicodedata.east_asian_width(before[-1]) in ("W", "F")
    is_korean = "HANGUL" in unicodedata.name(before[-1], "")
    return "" if is_wide and not is_korean else " "
