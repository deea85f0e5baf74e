"""Estimates the steady background noise of a stream, and subtracts it from the spectrum."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_MEMORY_MS = 1500  # within this time even fluent speech leaves each frequency quiet once
_SMOOTHING_MS = 128
_MINIMUM_BIAS = 3  # the lowest smoothed power of steady noise is about a third of its mean

_HOP_MS = 16
_WARM_UP_MS = 500  # before this, the estimate may consist of speech
_OVERSUBTRACTION = 3  # the power of noise varies, and its peaks would be left as chirps


class NoiseFloor:
    """The noise at each frequency is judged by the lowest power that the frequency has had lately."""

    def __init__(self, hop_ms: int) -> None:
        self._recent: deque[Floats] = deque(maxlen=_SMOOTHING_MS // hop_ms)
        self._smoothed: deque[Floats] = deque(maxlen=_MEMORY_MS // hop_ms)

    def update(self, power: Floats) -> Floats | None:
        """Take the next frame's power spectrum and return the noise's, or None while there are too few frames."""
        self._recent.append(power)
        if len(self._recent) != self._recent.maxlen:
            return None
        self._smoothed.append(np.mean(self._recent, axis=0))
        return _MINIMUM_BIAS * np.min(self._smoothed, axis=0)


class NoiseReducer:
    """It filters one stream of 16-bit samples, and holds back up to 32 ms of them until more come."""

    def __init__(self, rate: int, decibels: float) -> None:
        """No frequency is lowered by more than `decibels`."""
        self._hop = rate * _HOP_MS // 1000
        # This window is applied twice, and its squares sum to 1 when they overlap by half.
        self._window = np.sin(np.pi * np.arange(2 * self._hop) / (2 * self._hop)).astype(np.float32)
        self._min_gain = 10 ** (-decibels / 20)
        self._noise_floor = NoiseFloor(_HOP_MS)
        self._num_frames = 0
        self._pending = np.zeros(self._hop, np.float32)  # input, from the start of the next frame
        self._overlap: Floats | None = None  # the second half of the last frame's output

    def filter(self, pcm: bytes) -> bytes:
        hop = self._hop
        samples = np.concatenate((self._pending, np.frombuffer(pcm, "<i2")))
        output = [np.empty(0, np.float32)]
        while len(samples) >= 2 * hop:
            frame = self._filter_frame(samples[: 2 * hop])
            if self._overlap is not None:  # the first frame's first half lies before the stream
                output.append(self._overlap + frame[:hop])
            self._overlap = frame[hop:]
            samples = samples[hop:]
        self._pending = samples.copy()
        return _to_pcm(np.concatenate(output))

    def flush(self) -> bytes:
        """Return the samples that are held back, unfiltered. The estimate of the noise is kept for later ones."""
        held = self._pending[self._hop :] if self._overlap is None else self._pending
        self._pending = np.zeros(self._hop, np.float32)
        self._overlap = None
        return _to_pcm(held)

    def _filter_frame(self, samples: Floats) -> Floats:
        spectrum = np.fft.rfft(samples * self._window)
        power = np.abs(spectrum).astype(np.float32) ** 2
        noise = self._noise_floor.update(power)
        self._num_frames += 1
        if noise is not None and self._num_frames * _HOP_MS >= _WARM_UP_MS:
            spectrum *= np.maximum(1 - _OVERSUBTRACTION * noise / (power + 1e-6), self._min_gain)
        return np.fft.irfft(spectrum).astype(np.float32) * self._window


def _to_pcm(samples: Floats) -> bytes:
    return np.rint(samples).clip(-32768, 32767).astype("<i2").tobytes()
