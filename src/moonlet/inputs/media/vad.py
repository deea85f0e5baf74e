"""Silero's voice activity detector, in NumPy: torch belongs to the engine's thread."""

from functools import cache
from importlib.metadata import distribution

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import load_file

Floats = NDArray[np.float32]

RATE = 16000
FRAME = 512  # samples for each probability
_CONTEXT = 64  # samples before a frame, and as many of its own reflected after it
_FFT, _HOP = 256, 128
_STRIDES = (1, 2, 2, 1)
_FRAMES_AT_ONCE = 256  # bounds the memory


@cache
def _weights() -> dict[str, Floats]:
    # The package is not imported, since that would set torch to one thread.
    return load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))


class VoiceDetector:
    """For one stream, which may come in pieces of any length."""

    def __init__(self) -> None:
        self._samples = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros(_weights()["lstm_cell.weight_hh"].shape[1], np.float32)

    def __call__(self, samples: Floats) -> list[float]:
        """The probability of speech in each frame that these samples complete."""
        samples = np.concatenate((self._samples, samples))
        count = (len(samples) - _CONTEXT) // FRAME
        self._samples, probabilities = samples[count * FRAME :].copy(), list[float]()
        for first in range(0, count, _FRAMES_AT_ONCE):
            frames = sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME][first : first + _FRAMES_AT_ONCE]
            probabilities += map(self._step, _features(frames))
        return probabilities

    def _step(self, x: Floats) -> float:
        w = _weights()
        gates = w["lstm_cell.weight_ih"] @ x + w["lstm_cell.bias_ih"]
        gates += w["lstm_cell.weight_hh"] @ self._hidden + w["lstm_cell.bias_hh"]
        admit, forget, candidate, output = gates.reshape(4, -1)
        self._cell = _sigmoid(forget) * self._cell + _sigmoid(admit) * np.tanh(candidate)
        self._hidden = _sigmoid(output) * np.tanh(self._cell)
        return _sigmoid(w["final_conv.weight"].ravel() @ np.maximum(self._hidden, 0) + w["final_conv.bias"]).item()


def _features(frames: Floats) -> Floats:
    """A spectrogram of four steps, which convolutions reduce to one. `x` is `[frames, steps, channels]`."""
    w = _weights()
    windows = sliding_window_view(np.pad(frames, ((0, 0), (0, _CONTEXT)), "reflect"), _FFT, axis=1)[:, ::_HOP]
    x = np.abs(np.fft.rfft(windows * w["stft_conv.weight"][0, 0]))  # its first row, of frequency 0, is the window
    for n, stride in enumerate(_STRIDES, 1):
        taps = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (0, 0))), 3, axis=1)[:, ::stride]
        x = np.maximum(np.tensordot(taps, w[f"conv{n}.weight"], ((2, 3), (1, 2))) + w[f"conv{n}.bias"], 0)
    return x[:, 0]


def _sigmoid(x: Floats) -> Floats:
    return (1 + np.tanh(x / 2)) / 2
