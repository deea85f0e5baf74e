"""Tells what a file holds by its content. The terminal needs this, because no media type comes with a path."""

from moonlet.common.errors import RequestError
from moonlet.inputs.media.image import is_image
from moonlet.inputs.media.pdf import is_pdf

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the ones that editors save
_BINARY_CHARACTERS = frozenset("\0\1\2\3\4\5\6\16\17")


def as_text(data: bytes) -> str | None:
    """Returns the text with Unix line endings, or None if the data are not text."""
    from charset_normalizer import from_bytes

    if data.startswith(b"%PDF-"):
        return None
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False).best()
    if match is None or not _BINARY_CHARACTERS.isdisjoint(str(match)):
        return None
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def media_kind(data: bytes) -> str:
    """Returns the `kind` of a `Media` that holds this file."""
    if is_pdf(data):
        return "file"
    if is_image(data):
        return "image"
    from moonlet.inputs.media.container import opened, played

    try:
        with opened(data, "file") as container:
            return "video" if played(container.streams.video) else "audio"
    except RequestError:
        raise RequestError("this is not text, an image, a video, a sound or a PDF") from None
