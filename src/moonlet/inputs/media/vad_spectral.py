"""A voice activity detector without weights. It looks for sound that rises above the background like a voice.

The background is the lowest power that each frequency has had lately, so steady noise and hum never count, however
loud they are. A voice has a pitch, or if it is hoarse, at least a spectrum whose shape keeps changing. Clicks and gusts
have neither. Music has both, and is taken for speech.
"""

from collections import deque

import numpy as np

from moonlet.inputs.media.noise import Floats, NoiseFloor

_SAMPLE_RATE = 16000
_FRAME_MS = 32
_FFT_SIZE = 1024  # a bin is 15.6 Hz wide
_SPEECH_BINS = slice(6, 256)  # 94 to 4,000 Hz
_BAND_STARTS = [0, 26, 58, 122]  # within those bins: about 100, 500, 1,000 and 2,000 Hz
_LAST_HARMONIC_BIN = 128  # above 2,000 Hz the harmonics of a natural voice blur together
_PITCH_LAGS = slice(_SAMPLE_RATE // 400, _SAMPLE_RATE // 70)  # the periods of voices, in samples

_QUANTIZATION_POWER = 2e-8  # in one bin, of the rounding to 16 bits

# Each score rises from 0 to 1 between its two values.
_LOUDNESS_DB = (4, 9)
_PERIODICITY = (0.27, 0.45)
_ARTICULATION_DB = (3.5, 6)
_ARTICULATION_FRAMES = 6
# Other sound may be a consonant or a whisper. At the default threshold it prolongs a turn but begins none.
_UNVOICED_PROBABILITY = 0.4
_HANGOVER_FRAMES = 12  # so soon after a vowel, such sound is more likely part of the same phrase
_HANGOVER_PROBABILITY = 0.7


class SpectralVad:
    """It judges one stream, whose windows must come in order."""

    context = 256  # samples before each frame that its window includes

    def __init__(self) -> None:
        self._noise_floor = NoiseFloor(_FRAME_MS)
        self._recent_power: deque[Floats] = deque(maxlen=_ARTICULATION_FRAMES)
        self._voiced_run = 0  # frames in a row that have been like a voice
        self._hangover = 0  # frames of it that are left

    def probabilities(self, windows: Floats) -> list[float]:
        """Return the probability of speech for each row of `[frames, context + frame]` samples."""
        return [self._probability(window) for window in windows]

    def _probability(self, window: Floats) -> float:
        spectrum = np.fft.rfft((window - window.mean()) * np.hanning(len(window)), _FFT_SIZE)
        power = np.abs(spectrum[_SPEECH_BINS]).astype(np.float32) ** 2
        self._recent_power.append(power)
        noise = self._noise_floor.update(power)
        if noise is None:
            return 0.0
        background = noise + _QUANTIZATION_POWER
        levels = _band_levels_db(np.array(self._recent_power), background)
        loudness = np.interp(levels[-1].max(), _LOUDNESS_DB, (0, 1))
        voicing = max(
            float(np.interp(_periodicity(power, background), _PERIODICITY, (_UNVOICED_PROBABILITY, 1))),
            float(np.interp(_articulation_db(levels), _ARTICULATION_DB, (_UNVOICED_PROBABILITY, 1))),
        )
        self._voiced_run = self._voiced_run + 1 if loudness * voicing >= 0.5 else 0
        if self._voiced_run >= 2:
            self._hangover = _HANGOVER_FRAMES
        elif self._hangover:
            self._hangover -= 1
            voicing = max(voicing, _HANGOVER_PROBABILITY)
        return float(loudness * voicing)


def _band_levels_db(power: Floats, background: Floats) -> Floats:
    """Return how far `[frames, bins]` of power are above the background, as `[frames, bands]`."""
    ratios = np.add.reduceat(power, _BAND_STARTS, axis=1) / np.add.reduceat(background, _BAND_STARTS)
    return 10 * np.log10(np.maximum(ratios, 1))


def _articulation_db(levels: Floats) -> float:
    """Return how much the bands move against each other, in sound that has been loud in all these frames."""
    if levels.max(axis=1).min() < _LOUDNESS_DB[1]:
        return 0.0
    shapes = levels - levels.mean(axis=1, keepdims=True)
    return float(shapes.std(axis=0).max())


def _periodicity(power: Floats, background: Floats) -> float:
    """Return the highest normalized autocorrelation at a voice's period, of the sound without its background."""
    # The square root keeps one strong resonance from passing for a series of harmonics.
    magnitudes = np.zeros(_FFT_SIZE // 2 + 1)
    magnitudes[_SPEECH_BINS] = np.sqrt(np.maximum(power - background, 0))
    magnitudes[_LAST_HARMONIC_BIN:] = 0
    autocorrelation = np.fft.irfft(magnitudes)
    return float(autocorrelation[_PITCH_LAGS].max() / (autocorrelation[0] + 1e-12))
