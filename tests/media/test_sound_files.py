import io
import wave

import numpy as np
import pytest

from moonlet.media.audio import decode_audio
from moonlet.media.sound_files import SoundWriter
from tests.support.samples import tone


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
