"""Cuts groups of rows into blocks of one size, where only the device knows how many rows each group has."""

from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    groups: Tensor  # [blocks]: the group that each belongs to
    rows: Tensor  # [blocks, size]. Where a block is not full, they repeat a row that exists.
    live: Tensor  # [blocks, size]: False for those repeats


def cut_into_blocks(starts: Tensor, most_rows: int, size: int) -> Blocks:
    """Group g has the rows from starts[g] to starts[g + 1]. There are as many blocks as any such groups can need."""
    starts = starts.long()
    num_groups = len(starts) - 1
    counts = (starts[1:] - starts[:-1] + size - 1) // size
    stops = counts.cumsum(0)
    block = torch.arange(min(most_rows, most_rows // size + num_groups), device=starts.device)
    groups = torch.searchsorted(stops, block, right=True).clamp(max=num_groups - 1)
    first_rows = starts[groups] + (block - (stops - counts)[groups]) * size
    rows = first_rows[:, None] + torch.arange(size, device=starts.device)
    last_rows = starts[groups + 1, None] - 1
    return Blocks(groups, torch.minimum(rows, last_rows).clamp(min=0), rows <= last_rows)
