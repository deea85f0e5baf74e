import io
import wave

import numpy as np
import pytest

from fixtures.samples import tone
from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.sound_files import SoundWriter, float_wav_file, wav_file, wav_samples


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


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_keeps_the_pitch(speed):
    samples = (10000 * np.sin(2 * np.pi * 440 * np.arange(96000) / 24000)).astype("<i2")
    writer = SoundWriter("wav", 24000, streaming=False, speed=speed)
    pieces = [writer.write(piece.tobytes()) for piece in np.array_split(samples, 9)]
    with wave.open(io.BytesIO(b"".join([*pieces, writer.close()]))) as file:
        got = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert len(got) == pytest.approx(len(samples) / speed, rel=0.03)
    assert np.abs(np.fft.rfft(got)).argmax() * 24000 / len(got) == pytest.approx(440, abs=3)


@pytest.mark.parametrize(("format", "silence"), [("mulaw", 0xFF), ("alaw", 0xD5)])
def test_g711_is_a_byte_for_each_sample_at_8_khz(format, silence):
    writer = SoundWriter(format, 24000)
    assert writer.write(bytes(48000)) + writer.close() == bytes([silence]) * 8000


def test_aac():
    samples, writer = tone(2, 24000), SoundWriter("aac", 24000)
    got = decode_audio(writer.write(samples.tobytes()) + writer.close(), 24000)[1024:]  # the encoder's delay
    assert np.abs(got[1000:47000] - samples[1000:47000] / 32768).mean() < 0.02


@pytest.mark.parametrize("rate", [16000, 24000, 48000])
def test_a_whole_mp3_has_the_length_of_its_samples(rate):
    writer = SoundWriter("mp3", rate, streaming=False)
    assert len(decode_audio(writer.write(tone(1, rate).tobytes()) + writer.close(), rate)) == rate


@pytest.mark.parametrize("pcm", [b"", b"\1\0\2\0\3\0"])
def test_a_wav_file_is_what_pythons_own_writer_makes(pcm):
    with wave.open(wanted := io.BytesIO(), "w") as writer:
        writer.setparams((1, 2, 24000, 0, "NONE", ""))
        writer.writeframes(pcm)
    assert wav_file(pcm, 24000) == wav_file(pcm + b"\4", 24000) == wanted.getvalue()
    assert wav_samples(wanted.getvalue()) == pcm


def test_a_streamed_wav_states_no_length():
    header = SoundWriter("wav", 24000).write(b"")
    assert len(header) == 44 and header[4:8] == header[40:] == b"\xff" * 4


def test_floats_are_written_without_loss():
    samples = np.random.default_rng(0).normal(0, 0.1, 500).astype(np.float32)
    assert np.array_equal(decode_audio(float_wav_file(samples, 96000), 96000), samples)


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus", "aac"])
def test_a_writer_that_is_dropped_is_closed_before_it_is_collected(format):
    writer = SoundWriter(format, 24000)
    writer.write(tone(0.5, 24000).tobytes())
    container = writer._container
    del writer
    assert not container.streams
