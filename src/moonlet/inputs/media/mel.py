"""Whisper's log-mel spectrogram, for a clip of any length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError

_FRAMES_AT_ONCE = 2000  # bounds the memory of the transform

# Slaney's mel scale: 15 mels up to 1 kHz in equal steps, and from there 27 mels for each factor of 6.4.
_KNEE_HZ = 1000.0
_KNEE_MELS = 15.0
_LOG_STEP = np.log(6.4) / 27


@dataclass(frozen=True)
class Mel:
    rate: int = 16000
    size: int = 400  # of the transform
    hop: int = 160
    bins: int = 128

    def __call__(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns `[samples // hop, bins]`."""
        half = self.size // 2
        if len(samples) <= half:
            raise RequestError(f"the audio is too short: it must last more than {1000 * half / self.rate:g} ms")
        padded = np.pad(samples, half, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.size)[:: self.hop][: len(samples) // self.hop]
        window = np.hanning(self.size + 1)[:-1]
        filters = self._filters()

        levels = np.empty((len(frames), self.bins), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            power = np.abs(np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * window)) ** 2
            levels[start : start + _FRAMES_AT_ONCE] = np.log10(np.maximum(power @ filters, 1e-10))
        # Whisper keeps a range of 80 dB, and scales it to about -1 to 1.
        np.maximum(levels, levels.max() - 8, out=levels)
        levels += 4
        levels /= 4
        return levels

    def _filters(self) -> NDArray[np.float64]:
        """Returns `[frequencies, bins]`, which holds triangles of equal area."""
        mels = np.linspace(0, _KNEE_MELS + np.log(self.rate / 2 / _KNEE_HZ) / _LOG_STEP, self.bins + 2)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self.size, 1 / self.rate)[:, None]
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
        return np.asarray(triangles * 2 / (high - low))
