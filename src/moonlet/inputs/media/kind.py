"""Tells what a file holds by its content. The terminal needs this, because no media type comes with a path."""

from moonlet.common.errors import RequestError
from moonlet.common.text import decoded
from moonlet.inputs.media.image import is_image
from moonlet.inputs.media.pdf import is_pdf

_BINARY_CHARACTERS = frozenset("\0\1\2\3\4\5\6\16\17")


def as_text(data: bytes) -> str | None:
    """Returns the text with Unix line endings, or None if the data are not text."""
    if data.startswith(b"%PDF-"):
        return None
    text = decoded(data)
    if text is None or not _BINARY_CHARACTERS.isdisjoint(text):
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def media_kind(data: bytes) -> str:
    """Returns the `kind` of a `Media` that holds this file."""
    if is_pdf(data):
        return "file"
    if is_image(data):
        return "image"
    from moonlet.inputs.media.container import default_track, open_container

    try:
        with open_container(data, "file") as container:
            return "video" if default_track(container.streams.video) else "audio"
    except RequestError:
        raise RequestError("this is not text, an image, a video, a sound or a PDF") from None
