"""Cuts a recording where it is quiet."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_STEPS_PER_SECOND = 50  # at which the level is measured
_SILENCE_DB = -70  # of full scale: nothing can be heard
_RANGE_DB = 50  # below the loudest step, all counts as equally quiet
_GAP_STEPS = 15  # a forced cut goes to the quietest stretch of this length


class Piece(NamedTuple):
    """In samples."""

    span: slice
    heard: slice  # within that, from the first sound to the last


def cut_at_pauses(samples: NDArray[np.float32], rate: int, longest: float, pause: float | None = None) -> list[Piece]:
    """Into pieces of at most `longest` seconds, and in every pause of `pause` seconds. Silent ones are left out."""
    step = rate // _STEPS_PER_SECOND
    steps = samples[: len(samples) // step * step].reshape(-1, step)
    if not len(steps):
        return []
    levels = 10 * np.log10(np.einsum("ij,ij->i", steps, steps) / step + 1e-10)
    loud = _loud(levels)
    given = [0, *(_pauses(loud, round(pause * _STEPS_PER_SECOND)) if pause else ()), len(levels)]
    most, pieces = int(longest * _STEPS_PER_SECOND), []
    cuts = [cut for start, stop in pairwise(given) for cut in _starts(levels, start, stop, most)]
    for start, stop in pairwise([*cuts, len(levels)]):
        if levels[start:stop].max() > _SILENCE_DB:
            heard = start + np.flatnonzero(loud[start:stop])
            first, last = heard[[0, -1]].tolist() if len(heard) else (start, stop - 1)
            end = stop * step if stop < len(levels) else len(samples)
            pieces.append(Piece(slice(start * step, end), slice(first * step, (last + 1) * step)))
    return pieces


def _loud(levels: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Quiet is the lowest third of the way from the recording's noise to its speech."""
    noise, speech = np.percentile(np.maximum(levels, levels.max() - _RANGE_DB), [5, 99])
    return levels > noise + (speech - noise) / 3


def _pauses(loud: NDArray[np.bool_], shortest: int) -> list[int]:
    """The middle of each."""
    steps = np.flatnonzero(loud)
    return ((steps[:-1] + steps[1:] + 1) // 2)[np.diff(steps) > shortest].tolist()


def _starts(levels: NDArray[np.float32], start: int, stop: int, most: int) -> Iterator[int]:
    """Of pieces of at most `most` steps, none of them under a quarter of that."""
    yield start
    while stop - start > most:
        low, high = start + most // 4, min(start + most, stop - most // 4)
        loudness = np.convolve(levels[low:high], np.ones(_GAP_STEPS), "valid")
        start = high - 1 - _GAP_STEPS // 2 - int(loudness[::-1].argmin())  # the latest of equals
        yield start
