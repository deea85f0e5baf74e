import numpy as np
import pytest
import torch

from fixtures.samples import picture, sound_file, tone
from moonlet import RequestError
from moonlet.entrypoints.offline.arrays import audio_source, image_source, video_source
from moonlet.inputs.media.audio import decode_audio

PIXELS = np.array(picture(6, 5))


@pytest.mark.parametrize(
    "array", [PIXELS, PIXELS + 0.3, PIXELS.transpose(2, 0, 1), torch.tensor(PIXELS).permute(2, 0, 1).bfloat16()]
)
def test_a_picture_in_any_layout(array):
    assert np.array_equal(image_source(array), PIXELS)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_samples_in_any_layout_sound_as_their_file_does(rate):
    samples = tone(0.2, rate)
    wanted, floats = decode_audio(sound_file(samples, rate), 16000), samples / 32768
    for given in samples, floats, floats.tolist(), torch.tensor(floats)[None], np.stack([floats] * 2, axis=1):
        assert decode_audio(audio_source((given, float(rate))), 16000) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    "read",
    [
        lambda: image_source(np.zeros((4, 4, 7))),
        lambda: image_source(np.zeros((0, 4))),
        lambda: audio_source((np.zeros(9), 0)),
        lambda: audio_source(object()),
        lambda: video_source(PIXELS, None),
        lambda: video_source([], None),
    ],
)
def test_other_arrays_are_refused(read):
    with pytest.raises(RequestError):
        read()
