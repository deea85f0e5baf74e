"""What the decoders owe to the memory budget."""

import base64
import contextvars
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from moonlet import RequestError
from moonlet.inputs.budget import Abandoned, MemoryBudget
from moonlet.inputs.media.fetch import Fetcher
from moonlet.inputs.media.frame_list import with_timing
from moonlet.inputs.media.mel import Mel
from moonlet.inputs.media.pdf import pages_of
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Sampling
from tests.support.budgets import MIB
from tests.support.films import film, numbered
from tests.support.samples import data_url, encoded, sound_file, tone

READER = MediaReader(Fetcher(), max_pixels=10**8, max_frames=100, max_seconds=3600)
LARGE = Image.new("RGB", (1000, 1000))


def watch(source):
    return READER.video(source, lambda clip: Sampling([0], np.asarray))


READS = {
    "base64": lambda: READER.fetch(data_url(bytes(5 * MIB))),
    "image": lambda: READER.image(encoded(LARGE)),
    "page": lambda: READER.image(*pages_of(encoded(LARGE, "PDF"), 1)),
    "video": lambda: watch(film([LARGE])),
    "frames": lambda: watch(with_timing(data_url(encoded(LARGE, "JPEG"), "video/jpeg"), {})),
    "sound": lambda: READER.audio(sound_file(tone(30)), 16000),
    "silence": lambda: READER.audio(film(numbered(1), format="nut", sounds=[{0: tone(1), 99: tone(1)}]), 16000),
}


@pytest.mark.parametrize("kind", READS)
def test_what_is_decoded_is_charged(kind):
    with MemoryBudget(6 * MIB).request(), pytest.raises(RequestError, match="--request-memory-bytes"):
        READS[kind]()


@pytest.mark.parametrize("kind", READS)
def test_nothing_is_decoded_for_a_request_that_has_ended(kind):
    with MemoryBudget(2**30).request():
        context = contextvars.copy_context()
    with pytest.raises(Abandoned):
        context.run(READS[kind])


def test_a_video_stops_between_two_sampled_frames():
    def leave(frame):
        assert not account.closed
        account.closed = True

    with MemoryBudget(2**30).request() as account, pytest.raises(Abandoned):
        READER.video(film(numbered(30)), lambda clip: Sampling([0, 29], leave))


@pytest.mark.slow
def test_the_charge_for_a_long_sound_covers_its_copies():
    url = "data:;base64," + base64.b64encode(sound_file(np.tile(tone(1), 1200))).decode()
    with MemoryBudget(2**30).request() as account:
        tracemalloc.start()
        Mel()(READER.audio(url, 16000))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert account.held / 2 < peak < account.held
