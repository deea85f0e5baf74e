"""Tells what a file holds by its content, for the terminal, where no type comes with it."""

from moonlet.common.errors import RequestError
from moonlet.common.text import decoded
from moonlet.inputs.media.image import is_image
from moonlet.inputs.media.pdf import is_pdf


def as_text(data: bytes) -> str | None:
    """The text, however an editor saved it, or None if the data are not text."""
    if data.startswith(b"%PDF-") or (text := decoded(data)) is None or any(c in text for c in "\0\1\2\3\4\5\6\16\17"):
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def media_kind(data: bytes) -> str:
    """The `kind` of a `Media`."""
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
