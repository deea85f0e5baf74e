"""From scores to tokens, as `Backend.draw` defines it.

A GPU takes the rows together, so that the host need not wait. A CPU takes them one by one, and never sorts tokens:
only weights, and only those that might be kept. For one random number both give the same token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import NOT_FINITE as NOT_FINITE
from moonlet.kernels.interface import Ops
from moonlet.kernels.transfer import as_array, upload

Weights = NDArray[np.float32]


class Rule(NamedTuple):
    temperature: float  # 0 for the best token
    min_p: float
    top_k: float  # infinite for all
    top_p: float
    chance: float  # the random number, in [0, 1)


def draw(scores: Tensor, rules: Sequence[Rule], ops: Ops | None = None) -> Tensor:
    """An int64 token for each row, on the rows' device. A GPU needs its backend."""
    if scores.is_cpu:
        return torch.tensor(draw_each(scores, rules))
    assert ops
    return ops.draw(scores, upload(np.array(rules, np.float64), scores.device))


def draw_each(scores: Tensor, rules: Sequence[Rule]) -> list[int]:
    # The first NaN if there is one. NumPy's search is vectorized, and several times as fast as torch's.
    tokens = (rows := as_array(scores)).argmax(1).tolist()
    for row, rule in enumerate(rules):
        if not math.isfinite(rows.item(row, tokens[row])):
            tokens[row] = NOT_FINITE
        elif rule.temperature:
            tokens[row] = _one(rows[row], tokens[row], rule)
    return tokens


def _one(scores: Weights, best: int, rule: Rule) -> int:
    weights = torch.from_numpy(scores - scores[best]).div_(min(rule.temperature, 1e38)).exp_().numpy()
    if rule.min_p:
        weights *= weights >= rule.min_p
    tokens = _kept(weights, rule) if rule.top_k < len(weights) or rule.top_p < 1 else None
    running = torch.from_numpy(weights if tokens is None else weights[tokens]).cumsum(0, dtype=torch.float64).numpy()
    index = int(running.searchsorted(running[-1] * rule.chance, "right"))
    return index if tokens is None else int(tokens[index])


def _kept(weights: Weights, rule: Rule) -> NDArray[np.intp]:
    """The tokens that top-k and top-p leave, in their own order."""
    if rule.top_k < len(weights):
        ranked = np.partition(weights, -int(rule.top_k))[-int(rule.top_k) :]
        total = ranked.sum(dtype=np.float64)
    else:
        # Weights under this bound add up to less than the share left out. The largest is 1.
        total = weights.sum(dtype=np.float64)
        ranked = weights[weights >= np.float32(min(1.0, (1 - rule.top_p) * total / len(weights)))]
    ranked = np.sort(ranked)[::-1]
    if rule.top_p < 1:
        ranked = ranked[: ranked.cumsum(dtype=np.float64).searchsorted(rule.top_p * total) + 1]
    kept = weights > ranked[-1]
    kept[np.flatnonzero(weights == ranked[-1])[: len(ranked) - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)
