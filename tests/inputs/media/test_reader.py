"""What the reader owes to a request's account."""

import numpy as np
import pytest
from PIL import Image

from fixtures.budgets import MIB
from fixtures.films import film, number_of, numbered
from fixtures.readers import reader  # noqa: F401
from fixtures.samples import data_url, encoded, picture, sound_file, tone, video_file
from moonlet import RequestError
from moonlet.entrypoints.api.memory import MemoryBudget
from moonlet.inputs.account import Abandoned
from moonlet.inputs.media.clip import Sampling
from moonlet.inputs.media.frame_list import parse_frame_list
from moonlet.inputs.media.resize import Resize

# ruff: noqa: F811

LARGE = Image.new("RGB", (1000, 1000))


def unchanged(size):
    return []


def first(clip):
    return Sampling([0])


READS = {
    "base64": lambda reader: reader.fetch(data_url(bytes(5 * MIB))),
    "image": lambda reader: reader.image(encoded(LARGE), unchanged),
    "page": lambda reader: reader.image(*reader.pages(encoded(LARGE, "PDF")), unchanged),
    "video": lambda reader: reader.video(film([LARGE]), first),
    "frames": lambda reader: reader.video(parse_frame_list(data_url(encoded(LARGE, "JPEG"), "video/jpeg"), 1), first),
    "sound": lambda reader: reader.audio(sound_file(np.tile(tone(1), 40)), 16000),
    "silence": lambda reader: reader.audio(film(numbered(1), format="nut", sounds=[{0: tone(1), 99: tone(1)}]), 16000),
}


@pytest.mark.parametrize("kind", READS)
def test_what_is_decoded_is_charged(reader, kind):
    with MemoryBudget(6 * MIB).request() as account, pytest.raises(RequestError, match="--request-memory-bytes"):
        READS[kind](reader.for_account(account))


@pytest.mark.parametrize("kind", READS)
def test_nothing_is_decoded_for_a_request_that_has_ended(reader, kind):
    with MemoryBudget(2**30).request() as account:
        pass
    with pytest.raises(Abandoned):
        READS[kind](reader.for_account(account))


def test_a_file_and_a_pillow_image_are_resized_as_pillow_does(reader):
    image = picture(90, 60)
    wanted = image.resize((45, 30), Image.Resampling.LANCZOS).resize((8, 8), Image.Resampling.BICUBIC)

    def plan(size):
        return [Resize((size[0] // 2, size[1] // 2), Image.Resampling.LANCZOS), Resize((8, 8))]

    assert np.array_equal(reader.image(encoded(image), plan), wanted)
    assert np.array_equal(reader.image(image, plan), wanted)


def test_a_video_that_turns_out_shorter_is_planned_again(reader):
    data = video_file(numbered(8), 8)
    at = data.rindex(b"\x89PNG")
    video = reader.video(data[:at] + bytes(16) + data[at + 16 :], lambda clip: Sampling([0, clip.frames - 1]))
    assert (video.clip.frames, video.indices, [*map(number_of, video.frames)]) == (7, [0, 6], [0, 6])


@pytest.mark.parametrize(("data", "cause"), [(b"%PDF-1.4 and no more", "cannot be read"), (b"text", "not a PDF")])
def test_a_file_part_must_be_a_pdf(reader, data, cause):
    with pytest.raises(RequestError, match=cause):
        reader.pages(data)
