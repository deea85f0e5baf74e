"""OpenAI's text to speech. The talker reads the text out, and the text decoder has no part in it."""

import base64
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio.names import AnyModel, VoiceName, own_voice
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import EventStream, event
from moonlet.inputs.chat.events import Audio
from moonlet.inputs.media.sound_files import SoundWriter

_MEDIA_TYPES = {"mp3": "mpeg", "opus": "ogg"}  # those that are not named after the format
_CUE = "Read this aloud."
_PASSAGE_CHARACTERS = 300  # about 20 seconds of English, and a minute of Chinese
_BREAKS = [  # the best first: after a sentence, a clause, a word
    re.compile(pattern) for pattern in (r"[.!?…][\"'”’)\]]*\s|[。！？।؟][”」』）]*|\n", r"[,;:]\s|[，、；：—]", r"\s")
]


class SpeechRequest(ModelRequest):
    model: AnyModel = None
    input: str = Field(max_length=4096)
    voice: VoiceName = ""
    instructions: str = Field("", max_length=4096)
    speed: float = Field(1, ge=0.25, le=4)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    temperature: float | None = None
    seed: int | None = None


async def create(service: Service, request: SpeechRequest) -> Response:
    engine, format = service.engine, request.response_format
    voice = own_voice(request.voice, engine.info.voices, "voice" if engine.info.voices else "model")
    params, scripts = SamplingParams(temperature=request.temperature, seed=request.seed), list[Sequence[int]]()

    def recital(text: str) -> list[Request]:
        prepared = service.recital(text, voice, request.instructions or _CUE, params)
        scripts.append(prepared.script)
        return [prepared]

    if not (recitals := [await service.prepare(partial(recital, text)) for text in passages(request.input)]):
        raise RequestError("has nothing to say", "input")
    writer = SoundWriter("pcm16" if format == "pcm" else format, engine.info.sample_rate, speed=request.speed)
    sound = _sound(service, recitals, writer)
    if request.stream_format == "sse":
        return EventStream(_events(sound, sum(map(len, scripts))), service.options.sse_keep_alive_interval)
    return EventStream(sound, keep_alive=0, media_type=f"audio/{_MEDIA_TYPES.get(format, format)}")


def passages(text: str) -> Iterator[str]:
    """The talker stops at a limit of frames, and each costs more than the one before."""
    while len(text := text.strip()) > _PASSAGE_CHARACTERS:
        found = ([match.end() for match in pattern.finditer(text, 0, _PASSAGE_CHARACTERS)] for pattern in _BREAKS)
        end = next((ends[-1] for ends in found if ends), _PASSAGE_CHARACTERS)
        yield text[:end].strip()
        text = text[end:]
    if text:
        yield text


async def _sound(service: Service, recitals: Sequence[Replies], writer: SoundWriter) -> AsyncGenerator[bytes, None]:
    """One after another, or the later passages would slow the one that is being played."""
    for replies in recitals:
        async with aclosing(service.steps(replies)) as steps:
            async for ready in steps:
                pcm = b"".join(each.pcm for _, events in ready for each in events if isinstance(each, Audio))
                if data := writer.write(pcm):
                    yield data
    if data := writer.close():
        yield data


async def _events(sound: AsyncGenerator[bytes, None], tokens: int) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(sound):
            async for data in sound:
                yield event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})
    except Exception as error:  # the status line has already gone out
        yield event({"type": "error"} | ApiError.of(error).openai())
    else:
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        yield event({"type": "speech.audio.done", "usage": usage})
    yield "data: [DONE]\n\n"
