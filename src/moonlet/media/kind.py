"""Tells what a file holds by its content, for the terminal, where no type comes with it."""

import json

from moonlet.errors import RequestError
from moonlet.media.image import is_image
from moonlet.media.pdf import is_pdf


def as_text(data: bytes) -> str | None:
    """The text, however an editor saved it, or None if the data are not text."""
    for encoding in json.detect_encoding(data), "cp1252":  # the first goes by the byte-order mark, if there is one
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if not data.startswith(b"%PDF-") and not any(char in text for char in "\0\1\2\3\4\5\6\16\17"):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    return None


def media_kind(data: bytes) -> str:
    """The `kind` of a `Media`."""
    if is_pdf(data):
        return "file"
    if is_image(data):
        return "image"
    import av

    from moonlet.media.container import opened

    try:
        with opened(data, "file") as container:
            covers = av.stream.Disposition.attached_pic
            return "video" if any(not stream.disposition & covers for stream in container.streams.video) else "audio"
    except RequestError:
        raise RequestError("this is not text, an image, a video, a sound or a PDF") from None
