"""From scores to tokens, in vLLM's order: temperature, min-p, top-k, top-p.

A CPU takes the rows one by one, and sorts only what it must. A GPU takes them together, with no step that
depends on the values, so that the host need not wait. For one random number both give the same token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.transfer import as_array, upload

NOT_FINITE = -1  # in place of a token, for a row whose best score is NaN or infinite


class Rule(NamedTuple):
    temperature: float  # 0 for the best token
    min_p: float
    top_k: float  # infinite for all
    top_p: float
    chance: float  # the random number, in [0, 1)

    @property
    def ranked(self) -> bool:
        return self.top_k < math.inf or self.top_p < 1


def draw(scores: Tensor, rules: Sequence[Rule]) -> Tensor:
    """An int64 token for each row, on the rows' device."""
    if scores.is_cpu:
        return torch.tensor(draw_each(scores, rules))
    return draw_together(scores, rules)


def draw_each(scores: Tensor, rules: Sequence[Rule]) -> list[int]:
    return [_one(values, rule) for values, rule in zip(as_array(scores), rules, strict=True)]


def draw_together(scores: Tensor, rules: Sequence[Rule]) -> Tensor:
    peaks, tokens = scores.max(1)
    for ranked in False, True:
        if rows := [row for row, rule in enumerate(rules) if rule.temperature and rule.ranked == ranked]:
            some = upload(rows, scores.device)
            columns = upload(np.array([rules[row] for row in rows], np.float64), scores.device)
            temperature, min_p, top_k, top_p, chance = columns.split(1, dim=1)
            weights = ((scores[some] - peaks[some, None]) / temperature.float()).exp()
            weights = weights * (weights >= min_p)
            if ranked:
                most = int(min(scores.shape[1], max(rules[row].top_k for row in rows)))
                weights, order = (part[:, :most] for part in weights.sort(dim=1, descending=True, stable=True))
                weights = weights * (torch.arange(most, device=scores.device) < top_k)
            running = weights.cumsum(1, dtype=torch.float64)
            last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)  # of the tokens that top-p keeps
            picked = (running <= chance * running.gather(1, last)).sum(1, keepdim=True).minimum(last)
            tokens[some] = (order.gather(1, picked) if ranked else picked)[:, 0]
    return tokens.masked_fill(~peaks.isfinite(), NOT_FINITE)


def _one(values: NDArray[np.float32], rule: Rule) -> int:
    # The first NaN if there is one. NumPy's search is vectorized, and several times as fast as torch's.
    best = int(values.argmax())
    if not math.isfinite(values[best]):
        return NOT_FINITE
    if not rule.temperature:
        return best

    weights, tokens = torch.from_numpy(values - values[best]).div_(rule.temperature).exp_(), None
    if rule.min_p:
        weights[weights < rule.min_p] = 0
    if rule.top_k < math.inf:
        weights, tokens = weights.topk(min(int(rule.top_k), len(weights)))
    if rule.top_p < 1:
        weights, kept = _nucleus(weights, rule.top_p)
        tokens = kept if tokens is None else tokens[kept]
    running = weights.cumsum(0, dtype=torch.float64)
    index = int(torch.searchsorted(running, running[-1] * rule.chance, right=True))
    return index if tokens is None else int(tokens[index])


def _nucleus(weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The fewest largest weights that make up `share` of the total, and their indices. The largest is 1."""
    total = float(weights.sum())
    # Weights under this bound add up to less than the share left out, so they need not be sorted.
    candidates = (weights >= min(1.0, (1 - share) * total / len(weights))).nonzero()[:, 0]
    ordered, order = weights[candidates].sort(descending=True, stable=True)
    count = int(torch.searchsorted(ordered.cumsum(0, dtype=torch.float64), share * total)) + 1
    return ordered[:count], candidates[order[:count]]
