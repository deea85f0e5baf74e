"""Silero's voice activity detector, for the `vad` extra.

It runs in NumPy, because torch's threads belong to the engine. The package is never imported, since that would set
torch to one thread.
"""

from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import load_file

Floats = NDArray[np.float32]

_FFT_SIZE = 256
_HOP = 128
_CONV_STRIDES = (1, 2, 2, 1)


@cache
def installed_weights() -> dict[str, Floats] | None:
    """Return the weights in the `silero-vad` package, or None if no release that has them is installed."""
    try:
        package = distribution("silero-vad")
    except PackageNotFoundError:
        return None
    path = Path(str(package.locate_file("silero_vad/data/silero_vad_16k.safetensors")))
    return load_file(path) if path.is_file() else None


class SileroVad:
    """It judges one stream, whose windows must come in order."""

    context = 64  # samples before each frame that its window includes

    def __init__(self, weights: dict[str, Floats]) -> None:
        self._weights = weights
        hidden_size = weights["lstm_cell.weight_hh"].shape[1]
        self._hidden = np.zeros(hidden_size, np.float32)
        self._cell = np.zeros(hidden_size, np.float32)

    def probabilities(self, windows: Floats) -> list[float]:
        """Return the probability of speech for each row of `[frames, context + frame]` samples."""
        return [self._lstm_step(features) for features in self._encode(windows)]

    def _encode(self, windows: Floats) -> Floats:
        """Make a spectrogram of four steps from each window, and reduce it to one step by convolutions."""
        weights = self._weights
        padded = np.pad(windows, ((0, 0), (0, self.context)), "reflect")
        steps = sliding_window_view(padded, _FFT_SIZE, axis=1)[:, ::_HOP]
        taper = weights["stft_conv.weight"][0, 0]  # the filter of frequency 0 is the window function itself
        x = np.abs(np.fft.rfft(steps * taper))  # [frames, steps, channels]
        for layer, stride in enumerate(_CONV_STRIDES, 1):
            patches = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (0, 0))), 3, axis=1)[:, ::stride]
            x = np.tensordot(patches, weights[f"conv{layer}.weight"], ((2, 3), (1, 2)))
            x = np.maximum(x + weights[f"conv{layer}.bias"], 0)
        return x[:, 0]

    def _lstm_step(self, features: Floats) -> float:
        weights = self._weights
        gates = weights["lstm_cell.weight_ih"] @ features + weights["lstm_cell.bias_ih"]
        gates += weights["lstm_cell.weight_hh"] @ self._hidden + weights["lstm_cell.bias_hh"]
        input_gate, forget_gate, candidate, output_gate = gates.reshape(4, -1)
        self._cell = _sigmoid(forget_gate) * self._cell + _sigmoid(input_gate) * np.tanh(candidate)
        self._hidden = _sigmoid(output_gate) * np.tanh(self._cell)
        logit = weights["final_conv.weight"].ravel() @ np.maximum(self._hidden, 0) + weights["final_conv.bias"]
        return _sigmoid(logit).item()


def _sigmoid(x: Floats) -> Floats:
    return (1 + np.tanh(x / 2)) / 2  # this form cannot overflow
