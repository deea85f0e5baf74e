from importlib.metadata import distribution

import numpy as np
import pytest
import torch

from fixtures.voice import at_level, noise, spoken, turn, use_detector
from moonlet.inputs.media.vad import FRAME_MS, FRAME_SAMPLES, VoiceDetector


def probabilities(samples, pieces=1):
    detector = VoiceDetector()
    pieces = np.array_split((samples / 32768).astype(np.float32), pieces)
    return np.array([probability for piece in pieces for probability in detector.probabilities(piece)])


def speech_frames(samples):
    """Those at which two in a row count as speech, which is what begins a turn."""
    is_speech = probabilities(samples) >= 0.5
    return np.flatnonzero(is_speech[:-1] & is_speech[1:])


@pytest.mark.skipif(not hasattr(getattr(torch, "jit", None), "load"), reason="the reference is in TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_the_extra_equals_sileros_own_model():
    samples = np.tile(turn(rate=16000), 2)
    samples = samples + noise("white", len(samples) / 16000, -40)
    model = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    frames = torch.from_numpy(samples / np.float32(32768)).unfold(0, FRAME_SAMPLES, FRAME_SAMPLES)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        wanted = [model(frame, 16000).item() for frame in frames]
    assert min(wanted) < 0.1 and max(wanted) > 0.9
    np.testing.assert_allclose(probabilities(samples), wanted, atol=1e-4)


@pytest.mark.parametrize("detector", ["built-in", "silero"])
def test_the_pieces_in_which_audio_comes_change_nothing(monkeypatch, detector):
    use_detector(monkeypatch, detector)
    samples = turn(rate=16000)
    np.testing.assert_allclose(probabilities(samples, 500), probabilities(samples), atol=1e-4)


@pytest.mark.parametrize("kind", ["white", "pink", "brown", "hum", "clicks"])
def test_the_built_in_detector_finds_speech_in_noise_and_none_without(monkeypatch, kind):
    use_detector(monkeypatch, "built-in")
    assert not len(speech_frames(noise(kind, 5, -25)))
    for level in -20, -50:
        speech = at_level(spoken(rate=16000), level)
        samples = np.pad(speech, 16000)
        times = FRAME_MS * speech_frames(samples + noise(kind, len(samples) / 16000, level - 10))
        assert times[0] == pytest.approx(1000, abs=150)
        assert times[-1] == pytest.approx(1000 + len(speech) / 16, abs=400)
        assert np.diff(times).max() < 500  # the default silence, which would end the turn
