import base64

import numpy as np
import pytest

from moonlet import RequestError
from moonlet.inputs.media.fetch import Fetcher
from moonlet.inputs.media.frame_list import with_timing
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Clip, Sampling
from tests.support.films import film, numbered
from tests.support.samples import data_url, encoded

URL = "data:video/jpeg;base64," + ",".join(base64.b64encode(encoded(each, "JPEG")).decode() for each in numbered(4))
READER = MediaReader(Fetcher(), max_pixels=10**6, max_frames=4, max_seconds=1)


def read(url=URL, **options):
    """For a model that wants a frame every two seconds."""

    def plan(clip):
        return Sampling(range(0, clip.frames, max(1, round(2 * clip.rate))), lambda frame: round(np.mean(frame) / 8))

    return READER.video(with_timing(url, options), plan)


@pytest.mark.parametrize(
    ("options", "frames", "rate", "indices"),
    [
        ({}, 4, 1, [0, 1, 2, 3]),
        ({"fps": 8}, 4, 8, [0, 1, 2, 3]),
        ({"duration": 2}, 4, 2, [0, 1, 2, 3]),
        ({"fps": 30, "frames_indices": [0, 10, 200, 899], "total_num_frames": 900}, 900, 30, [0, 10, 200, 899]),
    ],
)
def test_every_frame_is_used_at_its_time_in_the_clients_video(options, frames, rate, indices):
    video = read(**options)
    assert (video.clip, video.indices, video.frames) == (Clip(frames, rate, (32, 16)), indices, [0, 1, 2, 3])


def test_sampling_on_request():
    assert read(do_sample_frames=True).frames == [0, 2]


def test_a_list_has_no_sound():
    assert READER.audio(with_timing(URL, {}), 16000) is None


def test_a_film_under_this_label_is_still_a_film():
    assert read(data_url(film(numbered(3)), "video/jpeg")).frames == [0, 2]


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        (URL + ",AAAA", {}, "--max-video-frames"),
        (URL.rpartition(",")[0] + ",AAAA", {}, "not an image"),
        (URL, {"frames_indices": [0, 1]}, "frames_indices"),
        (URL, {"frames_indices": [0, 1, 2, "3"]}, "frames_indices"),
        (URL, {"total_num_frames": 3}, "total_num_frames"),
        (URL, {"duration": "long"}, "duration"),
        (URL, {"fps": 0}, "fps"),
    ],
    ids=range(7),
)
def test_refusals(url, options, cause):
    with pytest.raises(RequestError, match=cause):
        read(url, **options)
