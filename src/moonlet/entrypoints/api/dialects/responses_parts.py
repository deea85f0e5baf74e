"""Reads the content parts of OpenAI's Responses API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported, parse_by_type, with_fields
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.messages import compact, expect, inline

Detail = Literal["auto", "low", "high", "original"]


class InputPart(ApiObject):
    prompt_cache_breakpoint: Harmless = None


class TextPart(InputPart):
    text: str
    annotations: Harmless = None
    logprobs: Harmless = None


class RefusalPart(InputPart):
    refusal: str


class MediaPart(InputPart):
    file_id: Annotated[Any, Unsupported("the server keeps no files; send the data or a URL")] = None


class ImagePart(MediaPart):
    image_url: str | None = None
    detail: Detail = "auto"


class FilePart(MediaPart):
    file_url: str | None = None
    file_data: str | None = None
    detail: Detail = "auto"
    filename: Harmless = None  # a file's own bytes tell its format


class AudioContainer(ApiObject):
    """Samples without a container, `audio/pcm`, are not supported."""

    type: Literal["audio/wav", "audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg"]


class AudioPart(MediaPart):
    audio_url: str | None = None
    format: AudioContainer | None = None


PARTS: dict[str, type[InputPart]] = {
    "input_text": TextPart,
    "output_text": TextPart,
    "text": TextPart,
    "refusal": RefusalPart,
    "input_image": ImagePart,
    "input_file": FilePart,
    "input_audio": AudioPart,
}


def read_content(content: object, field: str) -> str | Sequence[str | Media]:
    if isinstance(content, str):
        return content
    return compact([read_part(part, part_field) for part, part_field in with_fields(content, field)])


def read_part(given: object, field: str) -> str | Media:
    match part := parse_by_type(PARTS, given, field, "parts"):
        case TextPart():
            return part.text
        case RefusalPart():
            return part.refusal
        case ImagePart():
            url = expect(part.image_url, str, f"{field}.image_url")
            return Media("image", url, field, low_detail=part.detail == "low")
        case FilePart():
            url = part.file_url or inline(expect(part.file_data, str, f"{field}.file_data"))
            return Media("file", url, field, low_detail=part.detail == "low")
    assert isinstance(part, AudioPart)
    return Media("audio", expect(part.audio_url, str, f"{field}.audio_url"), field)
