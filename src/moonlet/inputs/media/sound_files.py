"""Writes mono sound in the formats that clients ask for. PyAV is imported late, since text needs none of it."""

import io
import struct
import wave
import weakref
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import av

Format = Literal["wav", "pcm16", "mp3", "flac", "opus", "aac"]
G711 = Literal["mulaw", "alaw"]  # without a header
G711_RATE = 8000

_CODECS = {  # FFmpeg's container and codec for each format
    "wav": ("wav", "pcm_s16le"),
    "float_wav": ("wav", "pcm_f32le"),
    "pcm16": ("s16le", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "mulaw": ("mulaw", "pcm_mulaw"),
    "alaw": ("alaw", "pcm_alaw"),
}
_CONTAINER_OPTIONS = {
    "wav": {"fflags": "+bitexact"},  # This leaves out the encoder's name, so the header has the usual 44 bytes.
    "ogg": {"page_duration": "100000"},  # By default a page waits for a second of sound.
}


def wav_file(pcm: bytes | bytearray, rate: int) -> bytes:
    """Returns a WAV file of these 16-bit samples. Half a sample at the end is dropped."""
    writer = SoundWriter("wav", rate, streaming=False)
    writer.write(bytes(pcm[: len(pcm) - len(pcm) % 2]))
    return writer.close()


def float_wav_file(samples: NDArray[Any], rate: int) -> bytes:
    """Returns a WAV file of these samples as 32-bit floats, whose full scale is 1."""
    writer = SoundWriter("float_wav", rate, streaming=False)
    writer.write(samples.astype("<f4").tobytes())
    return writer.close()


def wav_samples(file: bytes) -> bytes:
    """Returns the samples of a file that `wav_file` has made."""
    with wave.open(io.BytesIO(file)) as reader:
        return reader.readframes(reader.getnframes())


def pcm_frame(pcm: bytes, rate: int, start: int = 0, floats: bool = False) -> "av.AudioFrame":
    """`pcm` holds 16-bit samples, or 32-bit floats. `start` counts the samples before this frame."""
    import av

    samples = np.frombuffer(pcm, "<f4" if floats else "<i2")
    frame = av.AudioFrame.from_ndarray(samples[None], "flt" if floats else "s16", "mono")
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = start
    return frame


def from_g711(data: bytes, law: G711) -> bytes:
    """Returns telephone sound as 16-bit samples at the same rate."""
    import av

    if not data:
        return b""
    decoder = av.CodecContext.create(_CODECS[law][1], "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = G711_RATE
    decoder.layout = av.AudioLayout("mono")
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(data)))


class _Sink(io.BytesIO):
    """What has been sent cannot be changed, so the encoder of a stream must not seek back to its header."""

    def __init__(self, streaming: bool) -> None:
        super().__init__()
        self._streaming = streaming

    def seekable(self) -> bool:
        return not self._streaming


class SoundWriter:
    """Encodes samples as they come. The pieces that `write` and `close` return, joined, are one file."""

    def __init__(
        self, format: Format | G711 | Literal["float_wav"], rate: int, streaming: bool = True, speed: float = 1
    ) -> None:
        """`speed` changes the pace and keeps the pitch."""
        import av

        self._format = format
        self._rate = rate
        self._streaming = streaming
        self._sink = _Sink(streaming)
        self._samples_written = 0
        self._tempo = None if speed == 1 else _tempo_filter(rate, speed)

        container, codec = _CODECS[format]
        options = {"flush_packets": "1", **_CONTAINER_OPTIONS.get(container, {})}
        self._container = av.open(self._sink, "w", container, options=options)
        stream = self._container.add_stream(codec, G711_RATE if format in ("mulaw", "alaw") else rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._container.start_encoding()
        # A writer is dropped when its client leaves. If the garbage collector finds the container still open, PyAV 17
        # writes the trailer to a file that it has already freed, and the process crashes.
        self._close_container = weakref.finalize(self, self._container.close)

    def write(self, pcm: bytes) -> bytes:
        if pcm:
            frame = pcm_frame(pcm, self._rate, self._samples_written, floats=self._format == "float_wav")
            self._samples_written += frame.samples
            self._encode(frame)
        return self._drain() if self._streaming else b""

    def close(self) -> bytes:
        self._encode(None)
        self._close_container()
        return self._drain()

    def _encode(self, frame: "av.AudioFrame | None") -> None:
        frames = _filtered(self._tempo, frame) if self._tempo else [frame]
        for each in frames:
            for packet in self._stream.encode(each):
                if self._format == "mp3":
                    _state_whole_delay(packet)
                self._container.mux(packet)

    def _drain(self) -> bytes:
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return data


def _state_whole_delay(packet: "av.Packet[Any]") -> None:
    """An MP3's header tells players how many samples of the encoder's delay to skip.

    The muxer copies that number from the first packet. The FFmpeg in PyAV 19 spreads the delay over two packets when
    the rate is below 32 kHz, which would make the sound start late. A packet's negative timestamp has the whole delay.
    """
    if packet.pts is None or packet.pts >= 0 or not packet.has_sidedata("skip_samples"):
        return
    skip = packet.get_sidedata("skip_samples")
    skip.update(struct.pack("<I", -packet.pts) + bytes(skip)[4:])
    packet.set_sidedata(skip)


def _tempo_filter(rate: int, speed: float) -> "av.filter.Graph":
    import av

    graph = av.filter.Graph()
    source = graph.add_abuffer(format="s16", sample_rate=rate, layout="mono", time_base=Fraction(1, rate))
    # One filter skips no samples only from 0.5 to 2, so a greater change takes two.
    speeds = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    filters = [graph.add("atempo", str(each)) for each in speeds]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    return graph


def _filtered(graph: "av.filter.Graph", frame: "av.AudioFrame | None") -> Iterator["av.AudioFrame | None"]:
    """None marks the end of the sound, both going in and coming out."""
    import av

    graph.push(frame)
    with suppress(av.BlockingIOError, av.EOFError):
        while isinstance(ready := graph.pull(), av.AudioFrame):
            yield ready
    if frame is None:
        yield None
