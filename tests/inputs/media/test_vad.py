from importlib.metadata import distribution

import numpy as np
import pytest
import torch

from moonlet.inputs.media.vad import FRAME, VoiceDetector
from tests.support.voice import turn


@pytest.mark.parametrize("pieces", [1, 1000])
def test_it_equals_sileros_own_model_in_pieces_of_any_length(pieces):
    noise = np.random.default_rng(0).normal(0, 0.01, 2 * len(turn(rate=16000)))
    samples = (np.tile(turn(rate=16000), 2) / 32768 + noise).astype(np.float32)
    model = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    with torch.no_grad(), torch.jit.optimized_execution(False):
        wanted = [model(frame, 16000).item() for frame in torch.from_numpy(samples).unfold(0, FRAME, FRAME)]
    detector = VoiceDetector()
    got = [probability for piece in np.array_split(samples, pieces) for probability in detector(piece)]
    assert min(wanted) < 0.1 and max(wanted) > 0.9
    np.testing.assert_allclose(got, wanted, atol=1e-4)
