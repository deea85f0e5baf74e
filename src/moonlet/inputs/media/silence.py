"""Tells whether a recording is silent. A model that is asked to transcribe silence invents words."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moonlet.inputs.media.vad import FRAME_SAMPLES, Floats, VoiceDetector

# Levels are standard deviations, as shares of full scale.
_INAUDIBLE_LEVEL = 1e-5  # a third of one step of a 16-bit sample
_FAINT_LEVEL = 10 ** (-30 / 20)

_SYLLABLE_FRAMES = 3  # about 0.1 s. Anything shorter is a click
_BAND_EDGES = [3, 16, 32, 64, 128]  # bins of a frame's spectrum: about 100, 500, 1,000, 2,000 and 4,000 Hz
_STEADY_DB = 6  # noise stays within this of its usual level in every band, and speech does not
_DETECTOR_FRAMES = 48  # a detector needs about 1.5 s to tell speech from its background
_VOICED_SPEECH = 0.5
_POSSIBLE_SPEECH = 0.3  # less than begins a turn, since dropping words is worse than showing noise to the model


def is_silent(samples: Floats) -> bool:
    """Return whether a recording at the detector's rate is faint throughout and has nothing that might be speech.

    A loud recording is never silent, because detectors miss some words that a model hears, such as sung ones.
    """
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    # Digital silence is left out, or noise that follows it would seem to rise above the background.
    frames = frames[frames.std(axis=1) > _INAUDIBLE_LEVEL]
    if len(frames) < _SYLLABLE_FRAMES:
        return True
    level = _without_clicks(frames.std(axis=1)).max()
    if level > _FAINT_LEVEL:
        return False
    # Detectors miss very quiet speech, so it is amplified.
    frames = (frames - frames.mean()) * np.float32(_FAINT_LEVEL / level)
    if _is_steady(frames):
        return True
    # Noise that only grows or fades keeps the shape of its spectrum, so it must have a voice's pitch to count.
    keeps_shape = _is_steady(frames / frames.std(axis=1, keepdims=True))
    if len(frames) < _DETECTOR_FRAMES:  # a short recording is repeated
        frames = np.resize(frames, (_DETECTOR_FRAMES, FRAME_SAMPLES))
    probabilities = np.array(VoiceDetector().probabilities(frames.ravel()), np.float32)
    return bool(_without_clicks(probabilities).max() < (_VOICED_SPEECH if keeps_shape else _POSSIBLE_SPEECH))


def _is_steady(frames: Floats) -> bool:
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME_SAMPLES).astype(np.float32))) ** 2
    bands = np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]  # [frames, bands]
    levels = 10 * np.log10(bands + 1e-3 * bands.mean() + 1e-12)  # a band that is all but empty does not count
    return bool((_without_clicks(levels).max(axis=0) - np.percentile(levels, 25, axis=0)).max() < _STEADY_DB)


def _without_clicks(values: Floats) -> Floats:
    """Return, for each run of frames as long as a syllable, the value that all of them reach."""
    return sliding_window_view(values, _SYLLABLE_FRAMES, axis=0).min(axis=-1)
