import base64
from dataclasses import replace

import pytest

from fixtures.films import film, number_of, numbered
from fixtures.readers import reader  # noqa: F401
from fixtures.samples import data_url, encoded
from moonlet import RequestError
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.frame_list import parse_frame_list

URL = "data:video/jpeg;base64," + ",".join(base64.b64encode(encoded(each, "JPEG")).decode() for each in numbered(4))


@pytest.fixture
def read(reader):  # noqa: F811
    """For a model that wants a frame every two seconds."""

    def plan(clip):
        return Sampling(list(range(0, clip.frames, max(1, round(2 * clip.rate)))))

    def read(url=URL, **options):
        frames = parse_frame_list(url, max_frames=4)
        video = reader.video(replace(frames, timing=options) if frames else url, plan)
        return replace(video, frames=[number_of(frame) for frame in video.frames])

    return read


@pytest.mark.parametrize(
    ("options", "frames", "rate", "indices"),
    [
        ({}, 4, 1, [0, 1, 2, 3]),
        ({"fps": 8}, 4, 8, [0, 1, 2, 3]),
        ({"duration": 2}, 4, 2, [0, 1, 2, 3]),
        ({"fps": 30, "frames_indices": [0, 10, 200, 899], "total_num_frames": 900}, 900, 30, [0, 10, 200, 899]),
    ],
)
def test_every_frame_is_used_at_its_time_in_the_clients_video(read, options, frames, rate, indices):
    video = read(**options)
    assert (video.clip, video.indices, video.frames) == (Clip(frames, rate, (32, 16)), indices, [0, 1, 2, 3])


def test_sampling_on_request(read):
    assert read(do_sample_frames=True).frames == [0, 2]


def test_a_list_has_no_sound(reader):  # noqa: F811
    assert reader.audio(parse_frame_list(URL, 4), 16000) is None


def test_a_film_under_this_label_is_still_a_film(read):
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
def test_refusals(read, url, options, cause):
    with pytest.raises(RequestError, match=cause):
        read(url, **options)
