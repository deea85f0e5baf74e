import io
import wave

import numpy as np
import pytest
import transformers

from moonlet import RequestError
from moonlet.media.audio import decode_audio
from moonlet.media.mel import Mel
from moonlet.media.sound_files import SoundWriter
from tests.support.samples import picture, sound_file, tone, video_file


@pytest.mark.parametrize("samples", [201, 16000, 16159, 62 * 16000])
def test_the_mel_front_end_is_whispers_without_its_cut_at_30_seconds(samples):
    sound = (tone(62)[:samples] / 32768).astype(np.float32)
    extract = transformers.WhisperFeatureExtractor(feature_size=128)
    [wanted] = extract(sound, sampling_rate=16000, padding="longest", truncation=False)["input_features"]
    np.testing.assert_allclose(Mel()(sound), wanted.T, atol=1e-3)


def test_a_clip_too_short_to_reflect_is_refused():
    with pytest.raises(RequestError, match="too short"):
        Mel()(np.zeros(200, np.float32))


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


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus"])
@pytest.mark.parametrize("streaming", [False, True])
def test_written_pieces_join_into_one_file(format, streaming):
    samples, writer = tone(2, 24000), SoundWriter(format, 24000, streaming)
    pieces = [writer.write(piece.tobytes()) for piece in np.array_split(samples, 4)]
    assert all(pieces) == streaming
    got = decode_audio(b"".join([*pieces, writer.close()]), 24000)
    delay = 1105 if format == "mp3" and streaming else 0  # only a finished header can state the encoder's delay
    assert np.abs(got[delay:][1000:47000] - samples[1000:47000] / 32768).mean() < (
        0.02 if format in ("mp3", "opus") else 1e-6
    )


def test_a_whole_wav_states_its_length():
    writer = SoundWriter("wav", 24000, streaming=False)
    with wave.open(io.BytesIO(writer.write(b"\1\0" * 10) + writer.close())) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 10)


def test_a_wav_that_was_written_to_a_pipe_is_not_refused_for_its_stated_length():
    writer = SoundWriter("wav", 16000)
    assert len(decode_audio(writer.write(tone(1).tobytes()), 16000, max_seconds=2)) == 16000
