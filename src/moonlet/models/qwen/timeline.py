"""Three positions for every token: time, row and column. They are floats, as frame times need not be whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from moonlet.inputs.prompt import Prompt
from moonlet.models.expansion import Run

Places = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Placed(Run):
    places: Places  # [count, 3], counted from where the media part begins
    first: bool = False  # of its part


def counted(start: float, count: int) -> Places:
    """Text and sound advance on all three axes alike."""
    return np.repeat(np.arange(count, dtype=np.float32)[:, None] + np.float32(start), 3, axis=1)


def grid(time: float, rows: int, columns: int) -> Places:
    places = np.indices((1, rows, columns), dtype=np.float32).reshape(3, -1).T
    return places + np.array([time, 0, 0], np.float32)


def merged(pictures: Sequence[Placed], sounds: Sequence[Placed]) -> Iterator[Placed]:
    """The tokens of both in order of time, the picture first on a tie."""
    runs = [*pictures, *sounds]
    tokens = sorted((time, n, row) for n, run in enumerate(runs) for row, time in enumerate(run.places[:, 0].tolist()))
    for n, group in groupby(tokens, key=lambda token: token[1]):
        rows = [row for _, _, row in group]
        yield replace(runs[n], count=len(rows), row=rows[0], places=runs[n].places[rows])


def positions(prompt: Prompt, runs: Sequence[Placed]) -> Places:
    """After a media part, text goes on from the largest position that the part used."""
    pieces: list[Places] = []
    done, origin, following = 0, 0.0, 0.0
    for span, run in zip(prompt.spans, runs, strict=True):
        if run.first:
            pieces.append(counted(following, span.start - done))
            origin = following = following + span.start - done
        pieces.append(run.places + np.float32(origin))
        done, following = span.stop, max(following, float(pieces[-1].max()) + 1)
    return np.concatenate([*pieces, counted(following, len(prompt.tokens) - done)])
