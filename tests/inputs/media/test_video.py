import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from fixtures.films import film, first_frame, number_of, numbered, numbers, sampled, tagged
from fixtures.samples import sound_file, tone, video_file
from moonlet import RequestError
from moonlet.inputs.media.clip import Clip, Sampling, Video
from moonlet.inputs.media.resize import Resize
from moonlet.inputs.media.video import VideoFile

FRAMES = numbered(32)


def first_and_last(data):
    clip, frames = sampled(data, lambda clip: [0, clip.frames - 1])
    return Video(clip, [], [number_of(frame) for frame in frames])


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "h264"), ("matroska", "h264"), ("webm", "libvpx"), ("avi", "mpeg4")]
)
def test_containers(format, codec):
    video = first_and_last(video_file(FRAMES, Fraction(30000, 1001), format=format, codec=codec, pixels="yuv420p"))
    assert (video.clip, video.frames) == (Clip(32, pytest.approx(29.97, abs=0.001), (32, 16)), [0, 31])


def test_the_sampled_frames_come_resized():
    frames = VideoFile(video_file(FRAMES, 8)).sample(Sampling([3, 9], [Resize((4, 2))]))
    assert np.array_equal(frames, [np.full((2, 4, 3), 24), np.full((2, 4, 3), 72)])


def test_timestamps_that_claim_years_are_refused():
    with pytest.raises(RequestError, match="claims to last"):
        VideoFile(film(FRAMES[:3], [0, 1, 10**8], "matroska"))


@pytest.mark.parametrize(("rate", "cause"), [(b"1000000000:1", "frames a second"), (b"1:1000000000", "claims to last")])
def test_an_absurd_frame_rate_is_refused(rate, cause):
    with pytest.raises(RequestError, match=cause):
        VideoFile(b"YUV4MPEG2 W16 H16 F%s Cmono\n" % rate + 3 * (b"FRAME\n" + bytes(256)))


@pytest.mark.parametrize("format", ["mov", "avi", "nut"])
def test_frames_that_claim_an_absurd_size_are_refused(format):
    data = video_file(FRAMES[:1], 1, format=format)
    assert struct.pack(">II", 32, 16) in data
    with pytest.raises(RequestError, match="--max-image-pixels"):
        VideoFile(data.replace(b"IHDR" + struct.pack(">II", 32, 16), b"IHDR" + struct.pack(">II", 16000, 16000)), 10**6)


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


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_a_screen_recording_is_sampled_by_time(format):
    data = film(numbered(23), [*(n / 10 for n in range(20)), 5, 6, 9.9], format, rate=10)
    clip, shown = numbers(data, [0.55, 3, 5.5, 8, 9.95])
    assert (clip.seconds, shown) == (pytest.approx(10), [5, 19, 20, 21, 22])


def test_a_picture_that_starts_after_the_sound_keeps_its_place():
    clip, shown = numbers(film(numbered(3), [2, 3, 4], "matroska", sounds=[{0: tone(5)}]), [0, 2.5, 3.5, 4.5])
    assert (clip.seconds, shown) == (5, [0, 0, 1, 2])


def test_the_last_slide_stays_while_the_speaker_talks():
    clip, shown = numbers(film(numbered(4), [0, 1, 2, 5], "matroska", sounds=[{0: tone(9)}]), [8.5])
    assert (clip.seconds, shown) == (9, [3])


def test_a_damaged_frame_does_not_move_the_later_ones():
    data = video_file(FRAMES[:4], 1)
    at = data.index(b"\x89PNG", data.index(b"\x89PNG") + 1)
    assert numbers(data[:at] + bytes(16) + data[at + 16 :], [0.5, 1.5, 2.5, 3.5])[1] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("ratio", "turn", "size"), [(2, 0, (64, 16)), (Fraction(3, 4), 0, (24, 16)), (2, 90, (16, 64))]
)
def test_pixels_are_made_square(ratio, turn, size):
    def adjust(out):
        tagged(sample_aspect_ratio=Fraction(ratio))(out)
        out.streams.video[0].set_display_rotation(turn)

    assert first_frame(film(FRAMES[:1], adjust=adjust)).size == size


def test_the_limit_on_pixels_holds_for_the_stretched_picture():
    with pytest.raises(RequestError, match="128 by 16"):
        VideoFile(film(FRAMES[:1], adjust=tagged(sample_aspect_ratio=Fraction(4))), max_pixels=1000)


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
