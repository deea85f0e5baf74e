import numpy as np
import pytest

from fixtures.voice import at_level, noise, silence, spoken
from moonlet.inputs.media.noise import NoiseReducer


def reduced(samples, decibels, rate=24000, pieces=1):
    reducer = NoiseReducer(rate, decibels)
    pcm = b"".join(reducer.filter(piece.tobytes()) for piece in np.array_split(samples, pieces)) + reducer.flush()
    return np.frombuffer(pcm, "<i2")


@pytest.mark.parametrize("length", [1, 500, 20_000])
@pytest.mark.parametrize("rate", [8000, 24000])
def test_without_reduction_the_samples_come_back(rate, length):
    samples = noise("white", 3, -20, rate)[:length]
    assert np.array_equal(reduced(samples, 0, rate, pieces=70), samples)


@pytest.mark.parametrize("kind", ["white", "pink", "hum"])
@pytest.mark.parametrize("level", [-60, -35])
def test_steady_noise_falls_and_speech_gets_cleaner(kind, level):
    speech = np.concatenate([silence(2), at_level(spoken(), level + 10)]).astype(float)
    noisy = (speech + noise(kind, len(speech) / 24000, level, 24000)).astype("<i2")
    output = reduced(noisy, 20)
    assert output[24_000:47_000].std() < noisy[24_000:47_000].std() / 2
    assert (output - speech)[48_000:].std() < (noisy - speech)[48_000:].std()
