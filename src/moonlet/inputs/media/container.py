"""Opens audio and video files with FFmpeg's libraries."""

import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any, TypeVar

import av
from av.container import InputContainer
from av.frame import Frame
from av.stream import Disposition, Stream

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import stop_if_abandoned

# Formats that hold their own data. Playlists and scripts would make FFmpeg open other files and URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,eac3,flac,flv,gif,gsm,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,"
    "mpegts,mpegvideo,nistsphere,nut,ogg,tta,voc,w64,wav,wv,yuv4mpegpipe"
)
_SPLICE_SECONDS = 10  # FFmpeg's own threshold between a pause and a new clock
_PROBING = threading.Semaphore(os.cpu_count() or 1)  # decodes frames before their size is known and can be charged

# Before PyAV 19, a file whose tags are not UTF-8 opens only with this argument. Later releases have dropped it.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if hasattr(InputContainer, "metadata_errors") else {}

Track = TypeVar("Track", bound=Stream)


@contextmanager
def opened(data: bytes, kind: str) -> Iterator[InputContainer]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with _PROBING:
            container = av.open(io.BytesIO(data), "r", options=options, **_LENIENT_TAGS)
        with container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError, AttributeError) as error:  # the last when there is no decoder
        raise RequestError(f"the {kind} cannot be decoded: {getattr(error, 'strerror', None) or error}") from None


def played(streams: Sequence[Track]) -> Track | None:
    """The track that a player picks: the one marked as the default, or else the first. Cover art is no track."""
    tracks = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
    return max(tracks, key=lambda track: bool(track.disposition & Disposition.default), default=None)


def packets_of(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """Up to where the file is cut off, on the player's clock: all tracks share it, and it starts with the earliest.

    Broadcast formats may restart their clock, and are spliced where they do.
    """
    restarts, offset, due = av.format.Flags.ts_discont in av.format.Flags(container.format.flags), None, None
    avi = container.format.name == "avi"
    with suppress(av.InvalidDataError, av.EOFError):
        for packet in container.demux(stream, *container.streams.video):
            stop_if_abandoned()
            if avi:  # which stores only these; FFmpeg's guess of the others is a frame late
                packet.pts = packet.dts
            if offset is None and packet.pts is not None and not packet.is_discard and stream.time_base:
                # The stated start can miss the first frame of a slow video.
                start = min(packet.pts * packet.time_base, Fraction(container.start_time or 0, av.time_base))
                offset = -round(start / stream.time_base)
            if packet.stream.index != stream.index:
                continue
            if offset is not None and packet.pts is not None:
                if restarts and packet.dts is not None:
                    step = packet.duration or 0
                    if due is not None and not -step <= packet.dts + offset - due <= _SPLICE_SECONDS / packet.time_base:
                        offset = due - packet.dts
                    due = packet.dts + offset + step
                packet.pts += offset
            yield packet


def seconds_at(stream: Stream, stamp: int) -> float:
    return float(stamp * (stream.time_base or 0))


def frames_of(container: InputContainer, stream: Stream) -> Iterator[Frame]:
    """Like a player, this passes over damaged packets."""
    for packet in packets_of(container, stream):
        with suppress(av.InvalidDataError, av.EOFError):
            yield from packet.decode()
