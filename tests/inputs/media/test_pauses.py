import numpy as np
import pytest

from moonlet.inputs.media.pauses import cut_at_pauses

RATE = 1000


def bursts(seconds, noise, seed=0):
    """Sounds of 1 to 6 seconds with pauses of 0.6 to 1, and whether each sample is in a sound."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers([1000, 600], [6000, 1000], (seconds, 2)).ravel()
    loud = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)[: seconds * RATE]
    return (rng.normal(size=len(loud)) * np.where(loud, 0.2, noise)).astype(np.float32), loud


@pytest.mark.parametrize("noise", [0, 0.02])
def test_an_hour_is_cut_only_in_its_pauses_and_nothing_is_lost(noise):
    samples, loud = bursts(3600, noise)
    spans = [piece.span for piece in cut_at_pauses(samples, RATE, 30)]
    assert [span.start for span in spans] + [len(samples)] == [0] + [span.stop for span in spans]
    assert all(7 * RATE <= span.stop - span.start <= 30 * RATE for span in spans)
    assert not loud[[span.start for span in spans[1:]]].any()


@pytest.mark.parametrize("noise", [0, 0.02])
def test_every_pause_is_cut_if_that_is_asked_for(noise):
    samples, loud = bursts(100, noise)
    starts = np.flatnonzero(np.diff(loud, prepend=0) == 1)
    assert [piece.sound.start for piece in cut_at_pauses(samples, RATE, 10, 0.5)] == pytest.approx(starts, abs=40)


def test_sound_without_pauses_is_cut_all_the_same():
    spans = [piece.span for piece in cut_at_pauses(np.full(95_007, 0.1, np.float32), RATE, 30, 0.5)]
    assert len(spans) == 4 and spans[-1].stop == 95_007


@pytest.mark.parametrize("length", [0, 5])
def test_less_than_one_step_has_no_pieces(length):
    assert cut_at_pauses(np.zeros(length, np.float32), RATE, 30, 0.5) == []
