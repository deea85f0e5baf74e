import io
import struct

import av
import numpy as np
import pytest

from fixtures.films import film
from fixtures.samples import picture, sound_file, tone, video_file
from moonlet import RequestError
from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.sound_files import SoundWriter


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


@pytest.mark.parametrize("rate", [1, 999, 1_056_980_608])
@pytest.mark.parametrize(("format", "codec", "field"), [("wav", "pcm_s16le", "<I"), ("au", "pcm_s16be", ">I")])
def test_an_absurd_sample_rate_is_refused(rate, format, codec, field):
    data = sound_file(SECOND[:4000], 16000, format, codec).replace(
        struct.pack(field, 16000), struct.pack(field, rate), 1
    )
    with pytest.raises(RequestError, match=f"sample rate is {rate:,}"):
        decode_audio(data, 16000)


@pytest.mark.parametrize("channels", [0, 65, 500, 65535])
def test_an_absurd_number_of_channels_is_refused(channels):
    data = bytearray(sound_file(SECOND))
    struct.pack_into("<H", data, 22, channels)
    with pytest.raises(RequestError):
        decode_audio(bytes(data), 16000)


def packet_places(data):
    with av.open(io.BytesIO(data)) as container:
        return [(data.index(bytes(packet)), packet.size) for packet in container.demux() if packet.size]


@pytest.mark.parametrize(("format", "codec"), [("ipod", "aac"), ("adts", "aac"), ("ipod", "alac"), ("ac3", "ac3")])
def test_a_damaged_packet_costs_its_own_sound_and_moves_nothing_else(format, codec):
    clean = sound_file(tone(1, 48000), 48000, format, codec)
    wanted = decode_audio(clean, 48000)
    start, size = packet_places(clean)[5]
    for seed in range(60):
        random = np.random.default_rng(seed)
        damaged = bytearray(clean)
        at = start + int(random.integers(7, size // 2))  # past the header of an ADTS frame
        damaged[at : at + 16] = random.bytes(16)
        got = decode_audio(bytes(damaged), 48000)
        assert len(got) == len(wanted)
        assert np.abs(got - wanted)[-12000:].mean() < 0.01


def test_a_damaged_header_of_a_packet_does_not_end_the_recording():
    data = bytearray(sound_file(tone(2, 48000), 48000, "adts", "aac"))
    start, _ = packet_places(bytes(data))[60]
    data[start + 3 : start + 6] = bytes(3)  # the frame's length
    assert len(decode_audio(bytes(data), 48000)) == pytest.approx(96000, abs=2048)


def test_a_recording_of_which_nothing_decodes_is_refused():
    data = bytearray(sound_file(tone(1, 48000), 48000, "ipod", "aac"))
    for start, size in packet_places(bytes(data)):
        data[start : start + size] = bytes(size)
    with pytest.raises(RequestError, match="all of it is damaged"):
        decode_audio(bytes(data), 16000)
