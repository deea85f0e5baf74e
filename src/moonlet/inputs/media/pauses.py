"""Cuts a recording where it is quiet. Its level is measured in steps of 20 ms."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_STEPS_PER_SECOND = 50
_RANGE_DB = 50  # whatever is this far below the loudest step counts as equally quiet
_GAP_STEPS = 15  # a forced cut goes to the quietest stretch of this length


class AudioPiece(NamedTuple):
    """Both slices count samples of the whole recording."""

    span: slice
    sound: slice  # within the span, from its first sound to its last


def cut_at_pauses(
    samples: NDArray[np.float32], rate: int, max_seconds: float, pause_seconds: float | None = None
) -> list[AudioPiece]:
    """Cut into pieces of at most `max_seconds`, and also in every pause of `pause_seconds` if that is given."""
    step_size = rate // _STEPS_PER_SECOND
    num_steps = len(samples) // step_size
    if not num_steps:
        return []
    steps = samples[: num_steps * step_size].reshape(num_steps, step_size)
    levels = 10 * np.log10(np.einsum("ij,ij->i", steps, steps) / step_size + 1e-10)
    is_loud = _loud_steps(levels)

    pauses = _pause_middles(is_loud, round(pause_seconds * _STEPS_PER_SECOND)) if pause_seconds else []
    max_steps = int(max_seconds * _STEPS_PER_SECOND)
    starts: list[int] = []
    for start, stop in pairwise([0, *pauses, num_steps]):
        starts += _piece_starts(levels, start, stop, max_steps)

    pieces = []
    for start, stop in pairwise([*starts, num_steps]):
        loud = start + np.flatnonzero(is_loud[start:stop])
        first, last = loud[[0, -1]].tolist() if len(loud) else (start, stop - 1)
        end = stop * step_size if stop < num_steps else len(samples)  # the last piece takes the incomplete step
        pieces.append(AudioPiece(slice(start * step_size, end), slice(first * step_size, (last + 1) * step_size)))
    return pieces


def _loud_steps(levels: NDArray[np.float32]) -> NDArray[np.bool_]:
    """A step is loud if it is more than a third of the way from the recording's noise to its speech."""
    noise, speech = np.percentile(np.maximum(levels, levels.max() - _RANGE_DB), [5, 99])
    return levels > noise + (speech - noise) / 3


def _pause_middles(is_loud: NDArray[np.bool_], min_steps: int) -> list[int]:
    loud = np.flatnonzero(is_loud)
    middles = (loud[:-1] + loud[1:] + 1) // 2
    return middles[np.diff(loud) > min_steps].tolist()


def _piece_starts(levels: NDArray[np.float32], start: int, stop: int, max_steps: int) -> Iterator[int]:
    """Cut a stretch into pieces of at most `max_steps`. No cut leaves a piece under a quarter of that."""
    yield start
    min_steps = max_steps // 4
    while stop - start > max_steps:
        earliest = start + min_steps
        latest = min(start + max_steps, stop - min_steps)
        loudness = np.convolve(levels[earliest:latest], np.ones(_GAP_STEPS), "valid")
        # The search runs backwards, so that the latest of several equally quiet places wins.
        start = latest - 1 - _GAP_STEPS // 2 - int(loudness[::-1].argmin())
        yield start
