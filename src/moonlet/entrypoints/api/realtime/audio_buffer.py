"""The input audio buffer. Its times are in ms from the session's first audio, so they pass only as audio comes."""

from moonlet.entrypoints.api.realtime.session import AudioFormat
from moonlet.inputs.media.sound_files import from_g711


class InputAudioBuffer:
    """It holds 16-bit samples at the rate of its format."""

    def __init__(self, format: AudioFormat, start_ms: int = 0) -> None:
        self.format = format
        self.rate = format.sample_rate
        self._bytes_per_ms = 2 * self.rate // 1000
        self._pcm = bytearray()
        self._offset = start_ms * self._bytes_per_ms  # bytes that came before those in the buffer
        self._odd_byte = b""  # the first half of a sample that the last append ended in

    @property
    def start_ms(self) -> int:
        return self._offset // self._bytes_per_ms

    @property
    def end_ms(self) -> int:
        return (self._offset + len(self._pcm)) // self._bytes_per_ms

    @property
    def size(self) -> int:
        return len(self._pcm)

    @property
    def seconds(self) -> float:
        return len(self._pcm) / 2 / self.rate

    def decode(self, data: bytes) -> bytes:
        """Turn audio in the buffer's format into 16-bit samples."""
        return from_g711(data, self.format.law) if self.format.law else data

    def whole_samples(self, pcm: bytes) -> bytes:
        """Return the samples that this piece of the stream completes. Clients may cut the stream at any byte."""
        pcm = self._odd_byte + pcm
        end = len(pcm) - len(pcm) % 2
        self._odd_byte = pcm[end:]
        return pcm[:end]

    def append(self, pcm: bytes) -> None:
        self._pcm += pcm

    def peek(self, duration_ms: int) -> bytes:
        return bytes(self._pcm[: duration_ms * self._bytes_per_ms])

    def take(self, until_ms: int | None = None) -> bytes:
        """Remove and return the audio before that time, or all of it."""
        size = len(self._pcm) if until_ms is None else max(0, until_ms * self._bytes_per_ms - self._offset)
        taken = bytes(self._pcm[:size])
        del self._pcm[:size]
        self._offset += len(taken)
        return taken
