"""Writes mono 16-bit samples in the formats that clients ask for."""

import io
import struct
from fractions import Fraction
from typing import Literal

import numpy as np

Format = Literal["wav", "pcm16", "mp3", "flac", "opus"]

_CODECS = {"mp3": ("mp3", "libmp3lame"), "flac": ("flac", "flac"), "opus": ("ogg", "libopus")}  # container, codec
_UNKNOWN_LENGTH = 0xFFFFFFFF


class _Sink(io.BytesIO):
    """What has been sent cannot be changed, so a stream's encoder must not go back to its header."""

    def __init__(self, streaming: bool) -> None:
        super().__init__()
        self._streaming = streaming

    def seekable(self) -> bool:
        return not self._streaming


class SoundWriter:
    """The pieces that it returns, joined, are one file."""

    def __init__(self, format: Format, rate: int, streaming: bool = True) -> None:
        self._format, self._rate, self._streaming = format, rate, streaming
        self._sink, self._samples = _Sink(streaming), 0
        if format == "wav":
            self._sink.write(self._wav_header(_UNKNOWN_LENGTH))
        elif format in _CODECS:
            import av

            container, codec = _CODECS[format]
            # By default an Ogg page waits for a second of sound.
            self._container = av.open(
                self._sink, "w", container, options={"flush_packets": "1", "page_duration": "100000"}
            )
            stream = self._container.add_stream(codec, rate, layout="mono")
            assert isinstance(stream, av.AudioStream)
            self._stream = stream
            self._container.start_encoding()

    def write(self, pcm: bytes) -> bytes:
        if self._format not in _CODECS:
            self._sink.write(pcm)
        elif pcm:
            import av

            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._samples
            self._container.mux(self._stream.encode(frame))
        self._samples += len(pcm) // 2
        return self._drain() if self._streaming else b""

    def close(self) -> bytes:
        if self._format in _CODECS:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        elif self._format == "wav" and not self._streaming:
            self._sink.seek(0)
            self._sink.write(self._wav_header(2 * self._samples))
        return self._drain()

    def _drain(self) -> bytes:
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return data

    def _wav_header(self, size: int) -> bytes:
        form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self._rate, 2 * self._rate, 2, 16)
        riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_LENGTH), b"WAVE")
        return riff + form + struct.pack("<4sI", b"data", size)
