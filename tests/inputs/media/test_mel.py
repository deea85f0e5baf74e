import numpy as np
import pytest
import transformers

from fixtures.samples import tone
from moonlet import RequestError
from moonlet.inputs.media.mel import Mel


@pytest.mark.parametrize("samples", [201, 16000, 16159, 62 * 16000])
def test_the_mel_front_end_is_whispers_without_its_cut_at_30_seconds(samples):
    sound = (tone(62)[:samples] / 32768).astype(np.float32)
    extract = transformers.WhisperFeatureExtractor(feature_size=128)
    [wanted] = extract(sound, sampling_rate=16000, padding="longest", truncation=False)["input_features"]
    np.testing.assert_allclose(Mel()(sound), wanted.T, atol=1e-3)


def test_a_clip_too_short_to_reflect_is_refused():
    with pytest.raises(RequestError, match="too short"):
        Mel()(np.zeros(200, np.float32))
