"""Picks a token from each row of scores, as `Backend.sample` defines it.

A GPU samples the rows together, so that the host need not wait. A CPU takes them one by one, and sorts only the weights
of the tokens that might be kept. For one random number, both give the same token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import NOT_FINITE, Ops
from moonlet.kernels.transfer import as_array, upload

Floats = NDArray[np.float32]


class SamplingRow(NamedTuple):
    """The settings for sampling one token."""

    temperature: float  # 0 picks the best token.
    min_p: float
    top_k: float  # Infinity keeps all tokens.
    top_p: float
    uniform: float  # The random number, in [0, 1).


def sample(scores: Tensor, rows: Sequence[SamplingRow], ops: Ops) -> Tensor:
    """Returns an int64 token for each row, on the scores' device."""
    if ops.platform.is_gpu:
        return ops.sample(scores, upload(np.array(rows, np.float64), scores.device))
    return torch.tensor(sample_on_host(scores, rows))


def sample_on_host(scores: Tensor, rows: Sequence[SamplingRow], draft: Sequence[int | None] = ()) -> list[int]:
    """`draft` gives the draft token that each row was computed from, or None for the first row of a sequence.

    The rows after a rejected draft token are of no use, so they get their best token and cost no more.
    """
    array = as_array(scores)
    # NumPy's search is vectorized, and several times as fast as torch's. It finds the first NaN if there is one.
    tokens: list[int] = array.argmax(1).tolist()
    rejected = False
    for index, row in enumerate(rows):
        if draft:
            rejected = draft[index] is not None and (rejected or draft[index] != tokens[index - 1])
        if not math.isfinite(array.item(index, tokens[index])):
            tokens[index] = NOT_FINITE
        elif row.temperature and not rejected:
            tokens[index] = _sample_one(array[index], tokens[index], row)
    return tokens


def kept_tokens(scores: Floats, row: SamplingRow) -> NDArray[np.intp]:
    """Returns the tokens that `sample_on_host` picks among."""
    weights = _weights(scores, int(scores.argmax()), row)
    kept = _top_tokens(weights, row) if row.top_k < len(weights) or row.top_p < 1 else np.arange(len(weights))
    return kept[weights[kept] > 0]


def _weights(scores: Floats, best: int, row: SamplingRow) -> Floats:
    """A weight is a probability that is scaled so that the best token's is 1."""
    weights = torch.from_numpy(scores - scores[best]).div_(min(row.temperature, 1e38)).exp_().numpy()
    if row.min_p:
        weights *= weights >= row.min_p
    return weights


def _sample_one(scores: Floats, best: int, row: SamplingRow) -> int:
    weights = _weights(scores, best, row)
    kept = _top_tokens(weights, row) if row.top_k < len(weights) or row.top_p < 1 else None
    cumulative = torch.from_numpy(weights if kept is None else weights[kept]).cumsum(0, dtype=torch.float64).numpy()
    index = int(cumulative.searchsorted(cumulative[-1] * row.uniform, "right"))
    return index if kept is None else int(kept[index])


def _top_tokens(weights: Floats, row: SamplingRow) -> NDArray[np.intp]:
    """Returns the tokens that top-k and top-p leave, in the order of the vocabulary."""
    if row.top_k < len(weights):
        ranked = np.partition(weights, -int(row.top_k))[-int(row.top_k) :]
        total = ranked.sum(dtype=np.float64)
    else:
        # The weights under this bound add up to less than the share that top-p leaves out.
        total = weights.sum(dtype=np.float64)
        bound = min(1.0, (1 - row.top_p) * total / len(weights))
        ranked = weights[weights >= np.float32(bound)]
    ranked = np.sort(ranked)[::-1]
    if row.top_p < 1:
        ranked = ranked[: ranked.cumsum(dtype=np.float64).searchsorted(row.top_p * total) + 1]
    kept = weights > ranked[-1]
    # Of the tokens that tie for the last place, the first are kept.
    tied = np.flatnonzero(weights == ranked[-1])
    kept[tied[: len(ranked) - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)
