import io
from fractions import Fraction

import av
import numpy as np
import pytest

from fixtures.films import film, first_frame, numbered, numbers
from fixtures.samples import encoded, picture, tone
from moonlet import RequestError
from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.kind import media_kind


@pytest.mark.parametrize("second_clock", [0, 5000])
def test_joined_broadcast_files_play_one_after_the_other(second_clock):
    def half(frames, start):
        return film(frames, [start + n / 4 for n in range(8)], "mpegts", "libx264", "yuv420p", rate=4)

    clip, shown = numbers(half(numbered(8), 0) + half(numbered(16)[8:], second_clock), [1, 3])
    assert (clip.frames, clip.rate, shown) == (16, 4, [4, 12])


def test_the_default_track_is_played():
    def adjust(out):
        out.streams.audio[1].disposition = av.stream.Disposition.default

    data = film(numbered(1), format="matroska", sounds=[{0: 0 * tone(1)}, {0: tone(1)}], adjust=adjust)
    assert np.array_equal(decode_audio(data, 16000) * 32768, tone(1))


def test_cover_art_is_no_film():
    with av.open(file := io.BytesIO(), "w", "flac") as out:
        track, art = (
            out.add_stream("flac", 16000, layout="mono"),
            out.add_stream("png", width=8, height=8, pix_fmt="rgb24"),
        )
        art.disposition = av.stream.Disposition.attached_pic
        cover = av.Packet(encoded(picture(8, 8)))
        cover.stream, cover.time_base, cover.pts = art, Fraction(1), 0
        sound = av.AudioFrame.from_ndarray(tone(1)[None], "s16", "mono")
        sound.sample_rate = 16000
        out.mux([cover, *track.encode(sound), *track.encode()])
    assert len(av.open(io.BytesIO(file.getvalue())).streams.video) == 1 and media_kind(file.getvalue()) == "audio"
    with pytest.raises(RequestError, match="no video stream"):
        first_frame(file.getvalue())


def test_tags_need_not_be_utf_8():
    data = film(numbered(1), format="avi", sounds=[{0: tone(1)}], adjust=lambda out: out.metadata.update(title="Cafe"))
    assert b"Cafe" in data
    assert len(decode_audio(data.replace(b"Cafe", b"Caf\xe9"), 16000)) == 16000
