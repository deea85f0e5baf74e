"""Opens audio and video files with FFmpeg's libraries."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.frame import Frame
from av.stream import Stream

from moonlet.errors import RequestError

# Formats that hold their own data. Playlists and scripts would make FFmpeg open other files and URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,eac3,flac,flv,gif,gsm,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,"
    "mpegts,mpegvideo,nistsphere,nut,ogg,tta,voc,w64,wav,wv,yuv4mpegpipe"
)


@contextmanager
def opened(data: bytes, kind: str) -> Iterator[InputContainer]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError, AttributeError) as error:  # the last when there is no decoder
        raise RequestError(f"the {kind} cannot be decoded: {getattr(error, 'strerror', None) or error}") from None


def frames_of(container: InputContainer, stream: Stream) -> Iterator[Frame]:
    """Like a player, this passes over damaged packets and ends where the file is cut off."""
    try:
        for packet in container.demux(stream):
            try:
                yield from packet.decode()  # type: ignore[misc]
            except av.InvalidDataError:
                continue
    except (av.InvalidDataError, av.EOFError):
        return
