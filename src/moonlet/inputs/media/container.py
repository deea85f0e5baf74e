"""Opens audio and video files with FFmpeg's libraries, and reads their packets as a player does."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, TypeVar

import av
from av.container import InputContainer
from av.frame import Frame
from av.stream import Disposition, Stream

from moonlet.common.errors import RequestError

# These formats hold their own data. Playlists and scripts would make FFmpeg open other files and URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,eac3,flac,flv,gif,gsm,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,"
    "mpegts,mpegvideo,nistsphere,nut,ogg,tta,voc,w64,wav,wv,yuv4mpegpipe"
)
_SPLICE_SECONDS = 10  # FFmpeg's own threshold between a pause and a new clock
_MAX_READ_ERRORS = 100  # in a row, after which the rest of the file is taken to be cut off
_PROBE_PIXELS = 2**24

# Before PyAV 19, a file whose tags are not UTF-8 opens only with this argument. Later releases have dropped it.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if hasattr(InputContainer, "metadata_errors") else {}

Track = TypeVar("Track", bound=Stream)


@contextmanager
def open_container(data: bytes, kind: str, max_pixels: float = 0) -> Iterator[InputContainer]:
    """`kind` is what errors call the file.

    FFmpeg decodes some frames to learn about the tracks, before we can check their size. It is told to leave out those
    that are larger than both `max_pixels` and a size that costs little.
    """
    probe_pixels = int(min(max(max_pixels, _PROBE_PIXELS), 2**31 - 1))
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(probe_pixels)}
    try:
        with av.open(io.BytesIO(data), "r", options=options, **_LENIENT_TAGS) as container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise RequestError(f"the {kind} cannot be decoded: {getattr(error, 'strerror', None) or error}") from None


def default_track(streams: Sequence[Track]) -> Track | None:
    """Returns the track that a player picks: the one marked as the default, or else the first. Cover art is none."""
    tracks = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
    return max(tracks, key=lambda track: bool(track.disposition & Disposition.default), default=None)


def check_decoder(stream: Stream) -> None:
    if stream.codec_context is None:
        raise RequestError(f"the {stream.type} cannot be decoded: its codec is not known")


def read_packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """Yields the stream's packets, with timestamps on the player's clock, which starts with the earliest track.

    Broadcast formats may restart their clock, and are spliced where they do.
    """
    may_restart = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    is_avi = container.format.name == "avi"
    offset = None  # from the file's timestamps to the player's
    next_dts = None  # on the player's clock
    for packet in _demux(container, [stream, *container.streams.video]):
        if is_avi:  # AVI stores only the decoding times, and FFmpeg's guess of the others is a frame late.
            packet.pts = packet.dts
        if offset is None and packet.pts is not None and not packet.is_discard and stream.time_base:
            # The stated start can miss the first frame of a slow video.
            start = min(packet.pts * packet.time_base, Fraction(container.start_time or 0, av.time_base))
            offset = -round(start / stream.time_base)
        if packet.stream.index != stream.index:
            continue
        if offset is not None and packet.pts is not None:
            if may_restart and packet.dts is not None:
                duration = packet.duration or 0
                if next_dts is not None:
                    jump = packet.dts + offset - next_dts
                    if jump < -duration or to_seconds(stream, jump) > _SPLICE_SECONDS:
                        offset -= jump
                next_dts = packet.dts + offset + duration
            packet.pts += offset
        yield packet


def _demux(container: InputContainer, streams: Sequence[Stream]) -> Iterator["av.Packet[Any]"]:
    """Reads on after a damaged header of a packet, since most demuxers then find the next one."""
    errors_in_a_row = 0
    while errors_in_a_row < _MAX_READ_ERRORS:
        try:
            for packet in container.demux(*streams):
                errors_in_a_row = 0
                yield packet
            return
        except av.InvalidDataError:
            errors_in_a_row += 1
        except av.EOFError:
            return


def decode_packet(packet: "av.Packet[Any]") -> Sequence[Frame] | None:
    """Returns None if the packet is damaged. Decoders report damage with nearly any error code."""
    try:
        return packet.decode()
    except av.FFmpegError:
        return None


def to_seconds(stream: Stream, timestamp: int) -> float:
    return float(timestamp * (stream.time_base or 0))
