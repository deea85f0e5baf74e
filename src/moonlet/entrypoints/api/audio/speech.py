"""OpenAI's text to speech. The talker reads the text out, and the text decoder has no part in it."""

import base64
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import PromptTooLarge, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio.names import VoiceName, resolve_voice
from moonlet.entrypoints.api.dialects.base import Harmless, Unsupported
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import EventStream, event
from moonlet.inputs.chat.events import Audio
from moonlet.inputs.media.sound_files import SoundWriter

_MEDIA_SUBTYPES = {"mp3": "mpeg", "opus": "ogg"}  # the others are named after the format
_DEFAULT_INSTRUCTIONS = "Read this aloud."
_PASSAGE_CHARACTERS = 300  # about 20 seconds of English, and a minute of Chinese
_BREAKS = [  # where a passage may end, the best place first
    re.compile(r"[.!?…][\"'”’)\]]*\s|[。！？।؟][”」』）]*|\n"),  # after a sentence
    re.compile(r"[,;:]\s|[，、；：—]"),  # after a clause
    re.compile(r"\s"),  # after a word
]
_NO_CLONING = Unsupported("voices cannot be cloned or designed; choose one with `voice`")
_OWN_SAMPLING = "the talker samples by the checkpoint's settings, or greedily with a temperature of 0"


class SpeechRequest(ModelRequest):
    input: str = Field(max_length=4096)
    voice: VoiceName = ""
    instructions: str = Field("", max_length=4096)
    speed: float = Field(1, ge=0.25, le=4)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"

    # These have their names from chat completions.
    seed: int | None = None
    cache_salt: Harmless = None  # nothing that is read out is cached
    temperature: Annotated[Any, Unsupported(_OWN_SAMPLING, 0)] = None
    top_p: Annotated[Any, Unsupported(_OWN_SAMPLING, 1)] = None
    top_k: Annotated[Any, Unsupported(_OWN_SAMPLING, 0, -1)] = None
    repetition_penalty: Annotated[Any, Unsupported(_OWN_SAMPLING, 1)] = None

    # These are vLLM-Omni's, for its dedicated speech models.
    stream: Harmless = None  # the file is always sent as it is made
    task_type: Annotated[Any, Unsupported(_NO_CLONING.reason, "CustomVoice")] = None
    ref_audio: Annotated[Any, _NO_CLONING] = None
    ref_text: Annotated[Any, _NO_CLONING] = None
    speaker_embedding: Annotated[Any, _NO_CLONING] = None
    x_vector_only_mode: Annotated[Any, _NO_CLONING] = None
    language: Annotated[Any, Unsupported("the talker takes the language from the text", "Auto", "auto", "")] = None
    max_new_tokens: Annotated[Any, Unsupported("the whole text is always spoken")] = None


async def create(service: Service, request: SpeechRequest) -> Response:
    voices = service.engine.info.voices
    voice = resolve_voice(request.voice, voices, "voice" if voices else "model")
    params = SamplingParams(temperature=request.temperature, seed=request.seed)
    input_tokens = 0

    def requests(passage: str) -> list[Request]:
        nonlocal input_tokens
        try:
            recital = service.recital(passage, voice, request.instructions or _DEFAULT_INSTRUCTIONS, params)
        except PromptTooLarge as error:  # the passage is no part of the prompt
            raise error.with_field("instructions") from None
        input_tokens += len(recital.script)
        return [recital]

    recitals = [await service.prepare(partial(requests, passage)) for passage in passages(request.input)]
    if not recitals:
        raise RequestError("has nothing to say", "input")

    format = request.response_format
    writer = SoundWriter("pcm16" if format == "pcm" else format, service.engine.info.sample_rate, speed=request.speed)
    audio = _encoded_audio(service, recitals, writer)
    if request.stream_format == "audio":
        return EventStream(audio, keep_alive=0, media_type=f"audio/{_MEDIA_SUBTYPES.get(format, format)}")
    interval = service.options.sse_keep_alive_interval
    return EventStream(_events(audio, input_tokens), interval, keep_alive_event=partial(_delta_event, b""))


def passages(text: str) -> Iterator[str]:
    """Cut the text into passages. The talker stops at a limit of frames, and each frame costs more than the last."""
    text = text.strip()
    while len(text) > _PASSAGE_CHARACTERS:
        end = _passage_end(text)
        yield text[:end].strip()
        text = text[end:].strip()
    if text:
        yield text


def _passage_end(text: str) -> int:
    for pattern in _BREAKS:
        ends = [match.end() for match in pattern.finditer(text, 0, _PASSAGE_CHARACTERS)]
        if ends:
            return ends[-1]
    return _PASSAGE_CHARACTERS


async def _encoded_audio(
    service: Service, recitals: Sequence[Replies], writer: SoundWriter
) -> AsyncGenerator[bytes, None]:
    """The passages run one after another, or the later ones would slow the one that is being played."""
    for replies in recitals:
        async with aclosing(service.steps(replies)) as steps:
            async for ready in steps:
                pcm = b"".join(each.pcm for _, events in ready for each in events if isinstance(each, Audio))
                if data := writer.write(pcm):
                    yield data
    if data := writer.close():
        yield data


async def _events(audio: AsyncGenerator[bytes, None], input_tokens: int) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(audio):
            async for data in audio:
                yield _delta_event(data)
    except Exception as error:  # the status line has already gone out
        yield event({"type": "error"} | ApiError.of(error).openai())
    else:
        usage = {"input_tokens": input_tokens, "output_tokens": 0, "total_tokens": input_tokens}
        yield event({"type": "speech.audio.done", "usage": usage})
    yield "data: [DONE]\n\n"


def _delta_event(data: bytes) -> str:
    return event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})
