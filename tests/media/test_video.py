import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from moonlet import RequestError
from moonlet.media.video import Clip, Sampling, decode_video
from tests.support.samples import picture, sound_file, tone, video_file

FRAMES = [Image.new("RGB", (32, 16), (8 * n,) * 3) for n in range(32)]


def first_and_last(data):
    return decode_video(data, lambda clip: Sampling([0, clip.frames - 1], lambda frame: round(np.mean(frame) / 8)))


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "h264"), ("matroska", "h264"), ("webm", "libvpx"), ("avi", "mpeg4")]
)
def test_containers(format, codec):
    video = first_and_last(video_file(FRAMES, Fraction(30000, 1001), format=format, codec=codec, pixels="yuv420p"))
    assert (video.clip, video.frames) == (Clip(32, pytest.approx(29.97, abs=0.001), (32, 16)), [0, 31])


def test_only_sampled_frames_are_prepared():
    prepared = []
    decode_video(video_file(FRAMES, 8), lambda clip: Sampling([3, 9], prepared.append))
    assert [frame.getpixel((0, 0))[0] for frame in prepared] == [24, 72]


def test_a_header_that_promises_more_frames_than_decode():
    data = video_file(FRAMES, 8)
    at = data.rindex(b"\x89PNG")
    video = first_and_last(data[:at] + bytes(16) + data[at + 16 :])
    assert (video.clip.frames, video.frames) == (31, [0, 30])


def test_timestamps_overrule_a_stated_rate_that_is_far_off():
    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream("libvpx", 60, width=32, height=16)
        for n, image in enumerate(FRAMES[:5]):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = 30 * n, Fraction(1, 60)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    assert first_and_last(file.getvalue()).clip.rate == pytest.approx(2)


def test_a_phones_rotation_is_applied():
    upright = picture(16, 32)
    data = video_file([upright.transpose(Image.Transpose.ROTATE_90)], 1)
    at = data.index(b"tkhd") + 44  # the track's display matrix; this one turns a quarter clockwise
    data = data[:at] + struct.pack(">9i", 0, 65536, 0, -65536, 0, 0, 0, 0, 2**30) + data[at + 36 :]
    video = decode_video(data, lambda clip: Sampling([0], np.asarray))
    assert video.clip.size == (16, 32) and np.array_equal(video.frames[0], upright)


def test_a_list_of_other_files_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.mov").write_bytes(video_file(FRAMES, 8))
    with pytest.raises(RequestError, match="cannot be decoded"):
        first_and_last(b"ffconcat version 1.0\nfile clip.mov\n")


def test_a_file_with_only_sound():
    with pytest.raises(RequestError, match="no video stream"):
        first_and_last(sound_file(tone(1)))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_one_frame(format):
    video = first_and_last(video_file(FRAMES[9:10], 25, format=format, codec="h264", pixels="yuv420p"))
    assert (video.clip.frames, video.frames) == (1, [9, 9])
