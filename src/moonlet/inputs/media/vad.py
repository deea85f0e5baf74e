"""Voice activity detection (VAD), by Silero's model if the `vad` extra is installed and by the spectrum otherwise."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from moonlet.inputs.media import vad_silero
from moonlet.inputs.media.vad_spectral import SpectralVad

Floats = NDArray[np.float32]

SAMPLE_RATE = 16000
FRAME_SAMPLES = 512  # each frame gets one probability
FRAME_MS = 1000 * FRAME_SAMPLES // SAMPLE_RATE
_FRAMES_AT_ONCE = 256  # bounds the memory


class VoiceDetector:
    """It judges one stream at `SAMPLE_RATE`, which may come in pieces of any length."""

    def __init__(self) -> None:
        weights = vad_silero.installed_weights()
        self._model = vad_silero.SileroVad(weights) if weights else SpectralVad()
        self._pending = np.zeros(self._model.context, np.float32)  # the next frame's context, and its start

    def probabilities(self, samples: Floats) -> list[float]:
        """Return the probability of speech in each frame that these samples complete."""
        samples = np.concatenate((self._pending, samples))
        num_frames = (len(samples) - self._model.context) // FRAME_SAMPLES
        self._pending = samples[num_frames * FRAME_SAMPLES :].copy()
        if not num_frames:
            return []
        windows = sliding_window_view(samples, self._model.context + FRAME_SAMPLES)[::FRAME_SAMPLES]
        probabilities: list[float] = []
        for first in range(0, num_frames, _FRAMES_AT_ONCE):
            probabilities += self._model.probabilities(windows[first : first + _FRAMES_AT_ONCE])
        return probabilities
