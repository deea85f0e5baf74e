"""Writes mono 16-bit samples in the formats that clients ask for."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    import av

Format = Literal["wav", "pcm16", "mp3", "flac", "opus", "aac"]
G711 = Literal["mulaw", "alaw"]  # without a header
G711_RATE = 8000

_CODECS = {  # container, codec
    "wav": ("s16le", "pcm_s16le"),  # its header is written here, since FFmpeg's has more than simple readers expect
    "pcm16": ("s16le", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "mulaw": ("mulaw", "pcm_mulaw"),
    "alaw": ("alaw", "pcm_alaw"),
}
_UNKNOWN_LENGTH = 0xFFFFFFFF
_WAV_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")


def wav_header(rate: int, size: int = _UNKNOWN_LENGTH) -> bytes:
    """For `size` bytes of samples."""
    whole = min(size + _WAV_HEADER.size - 8, _UNKNOWN_LENGTH)
    return _WAV_HEADER.pack(b"RIFF", whole, b"WAVE", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size)


def wav_file(pcm: bytes | bytearray, rate: int) -> bytes:
    return wav_header(rate, len(pcm)) + pcm


def wav_samples(file: bytes) -> bytes:
    """Of what `wav_file` has made."""
    return file[_WAV_HEADER.size :]


def pcm_frame(pcm: bytes, rate: int, start: int = 0) -> "av.AudioFrame":
    import av

    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
    return frame


def from_g711(data: bytes, law: G711) -> bytes:
    import av

    decoder = av.CodecContext.create(_CODECS[law][1], "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate, decoder.layout = G711_RATE, av.AudioLayout("mono")
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(data))) if data else b""


class _Sink(io.BytesIO):
    """What has been sent cannot be changed, so a stream's encoder must not go back to its header."""

    def __init__(self, streaming: bool) -> None:
        super().__init__()
        self._streaming = streaming

    def seekable(self) -> bool:
        return not self._streaming


class SoundWriter:
    """The pieces that it returns, joined, are one file. `speed` changes the pace and keeps the pitch."""

    def __init__(self, format: Format | G711, rate: int, streaming: bool = True, speed: float = 1) -> None:
        import av

        self._format, self._rate, self._streaming = format, rate, streaming
        self._sink, self._samples = _Sink(streaming), 0
        self._tempo = None if speed == 1 else _tempo_filter(rate, speed)
        if format == "wav":
            self._sink.write(wav_header(rate))
        container, codec = _CODECS[format]
        # By default an Ogg page waits for a second of sound.
        options = {"flush_packets": "1"} | ({"page_duration": "100000"} if container == "ogg" else {})
        self._container = av.open(self._sink, "w", container, options=options)
        stream = self._container.add_stream(codec, G711_RATE if format in ("mulaw", "alaw") else rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._container.start_encoding()

    def write(self, pcm: bytes) -> bytes:
        if pcm:
            self._encode(pcm_frame(pcm, self._rate, self._samples))
            self._samples += len(pcm) // 2
        return self._drain() if self._streaming else b""

    def close(self) -> bytes:
        self._encode(None)
        self._container.close()
        if self._format == "wav" and not self._streaming:
            size = self._sink.seek(0, io.SEEK_END) - _WAV_HEADER.size
            self._sink.seek(0)
            self._sink.write(wav_header(self._rate, size))
        return self._drain()

    def _encode(self, frame: "av.AudioFrame | None") -> None:
        for each in _filtered(self._tempo, frame) if self._tempo else [frame]:
            self._container.mux(self._stream.encode(each))

    def _drain(self) -> bytes:
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return data


def _tempo_filter(rate: int, speed: float) -> "av.filter.Graph":
    import av

    graph = av.filter.Graph()
    source = graph.add_abuffer(format="s16", sample_rate=rate, layout="mono", time_base=Fraction(1, rate))
    steps = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # the range in which one filter skips nothing
    graph.link_nodes(source, *(graph.add("atempo", str(step)) for step in steps), graph.add("abuffersink")).configure()
    return graph


def _filtered(graph: "av.filter.Graph", frame: "av.AudioFrame | None") -> Iterator["av.AudioFrame | None"]:
    """None is the end, going in and coming out."""
    import av

    graph.push(frame)
    with suppress(av.BlockingIOError, av.EOFError):
        while isinstance(ready := graph.pull(), av.AudioFrame):
            yield ready
    if frame is None:
        yield None
