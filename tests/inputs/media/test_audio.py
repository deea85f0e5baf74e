import numpy as np
import pytest

from moonlet import RequestError
from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.sound_files import SoundWriter
from tests.support.films import film
from tests.support.samples import picture, sound_file, tone, video_file


@pytest.mark.parametrize(
    ("rate", "format", "codec"),
    [
        (44100, "wav", "pcm_s24le"),
        (8000, "wav", "pcm_mulaw"),
        (8000, "wav", "pcm_alaw"),
        (22050, "wav", "pcm_u8"),
        (96000, "wav", "pcm_f32le"),
        (48000, "ogg", "libopus"),
        (48000, "flac", "flac"),
        (44100, "mp3", "libmp3lame"),
        (48000, "webm", "libopus"),
        (44100, "ipod", "aac"),
    ],
)
@pytest.mark.parametrize("stereo", [False, True])
def test_any_rate_and_channel_count_gives_the_same_sound(rate, format, codec, stereo):
    samples = np.stack([tone(1, rate) * 1.5, tone(1, rate) * 0.5], axis=1).astype(np.int16) if stereo else tone(1, rate)
    got, wanted = decode_audio(sound_file(samples, rate, format, codec), 16000), tone(1, 32000)[::2] / 32768
    assert abs(len(got) - 16000) < 500
    assert np.abs(got[1000:15000] - wanted[1000:15000]).mean() < 0.02


def test_a_silent_video_has_no_track_and_garbage_is_an_error():
    assert decode_audio(video_file([picture(16, 16)], 1), 16000) is None
    with pytest.raises(RequestError, match="audio cannot be decoded"):
        decode_audio(b"not a sound" * 50, 16000)


def test_a_wav_that_was_written_to_a_pipe_is_not_refused_for_its_stated_length():
    writer = SoundWriter("wav", 16000)
    assert len(decode_audio(writer.write(tone(1).tobytes()), 16000, max_seconds=2)) == 16000


SECOND = tone(1)
QUIET = 0 * SECOND


@pytest.mark.parametrize("format", ["matroska", "nut"])
def test_a_late_start_and_a_gap_are_silent(format):
    data = film([picture(16, 16)] * 4, format=format, sounds=[{1: SECOND, 4: SECOND}])
    assert np.array_equal(decode_audio(data, 16000) * 32768, np.r_[QUIET, SECOND, QUIET, QUIET, SECOND])


def test_a_clock_that_starts_late_for_all_tracks_adds_no_silence():
    data = film([picture(16, 16)] * 2, [100, 101], "matroska", sounds=[{100: SECOND}])
    assert len(decode_audio(data, 16000)) == 16000


def test_silence_counts_towards_the_limit():
    with pytest.raises(RequestError, match="--max-audio-seconds"):
        decode_audio(film([picture(16, 16)], format="matroska", sounds=[{0: SECOND, 10**6: SECOND}]), 16000, 60)


def test_channels_in_opposite_phase_do_not_cancel():
    left, right = np.r_[SECOND, SECOND], np.r_[SECOND, -SECOND]
    assert np.array_equal(decode_audio(sound_file(np.stack([left, right], axis=1)), 16000) * 32768, left)


def test_unrelated_channels_are_averaged():
    data = sound_file(np.stack([SECOND, SECOND[::-1]], axis=1))
    np.testing.assert_allclose(decode_audio(data, 16000) * 32768, SECOND / 2 + SECOND[::-1] / 2)


@pytest.mark.parametrize(("channel", "gain"), [(0, 0.5), (2, 0.5**0.5), (3, 0), (5, 0.5**1.5)])
def test_surround_sound_is_mixed_down_as_in_itu_bs_775(channel, gain):
    samples = np.outer(SECOND, np.arange(6) == channel).astype(np.int16)  # left, right, centre, bass, two behind
    data = film([picture(16, 16)], format="mov", sounds=[{0: samples}], layout="5.1")
    np.testing.assert_allclose(decode_audio(data, 16000) * 32768, SECOND * gain, atol=1)
