"""Multimodal RoPE's three positions for every token: time, row and column.

They are floats, because the time of a frame need not be a whole position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from moonlet.inputs.prompt import Prompt
from moonlet.models.expansion import Run

Positions = NDArray[np.float32]  # [tokens, 3]


@dataclass(frozen=True, kw_only=True)
class PositionedRun(Run):
    positions: Positions  # counted from where the media part begins
    starts_part: bool = False


def linear_positions(start: float, count: int) -> Positions:
    """Text and sound advance on all three axes alike."""
    return np.repeat(np.arange(count, dtype=np.float32)[:, None] + np.float32(start), 3, axis=1)


def grid_positions(time: float, rows: int, columns: int) -> Positions:
    positions = np.indices((1, rows, columns), dtype=np.float32).reshape(3, -1).T
    return positions + np.array([time, 0, 0], np.float32)


def interleave(pictures: Sequence[PositionedRun], sounds: Sequence[PositionedRun]) -> Iterator[PositionedRun]:
    """Yields the tokens of both in order of time. On a tie the picture comes first."""
    runs = [*pictures, *sounds]
    tokens = sorted(
        (time, index, row) for index, run in enumerate(runs) for row, time in enumerate(run.positions[:, 0].tolist())
    )
    for index, group in groupby(tokens, key=lambda token: token[1]):
        rows = [row for _, _, row in group]
        yield replace(runs[index], count=len(rows), row=rows[0], positions=runs[index].positions[rows])


def prompt_positions(prompt: Prompt, runs: Sequence[PositionedRun]) -> Positions:
    """After a media part, text goes on from the largest position that the part used."""
    pieces: list[Positions] = []
    tokens_done = 0
    next_position = 0.0
    part_start = 0.0
    for span, run in zip(prompt.spans, runs, strict=True):
        if run.starts_part:
            text_tokens = span.start - tokens_done
            pieces.append(linear_positions(next_position, text_tokens))
            next_position += text_tokens
            part_start = next_position
        pieces.append(run.positions + np.float32(part_start))
        tokens_done = span.stop
        next_position = max(next_position, float(pieces[-1].max()) + 1)
    pieces.append(linear_positions(next_position, len(prompt.tokens) - tokens_done))
    return np.concatenate(pieces)
