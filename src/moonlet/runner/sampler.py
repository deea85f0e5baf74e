"""From a row of logits to a token."""

import math
import random
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from moonlet.errors import EngineError
from moonlet.sampling import Logprobs, SamplingParams

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow, and picks the best token anyway


class Sampler:
    """One request's sampler. It has its own random numbers, so a seed means the same in any batch.

    The order is vLLM's: bias, penalties, temperature, min-p, top-k, top-p.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] = (),
        stop_tokens: Collection[int] = (),
        forbidden: Sequence[int] = (),
    ) -> None:
        self._forbidden = torch.tensor(forbidden, dtype=torch.int64)
        self._params = params
        self._random = random.Random(params.seed)
        self._stop_tokens = list(stop_tokens)
        self._seen = set(prompt) if params.repetition_penalty not in (None, 1) else None
        self._counts: dict[int, int] = {}  # of the reply's tokens
        self._sampled = 0

    def sample(self, logits: Tensor) -> int:
        """Pick the next token. `logits` is left as it was."""
        logits = self._adjusted(logits)
        peak, best = logits.max(dim=0)
        if not math.isfinite(peak):
            raise EngineError("The model produced logits that are not finite numbers.")
        temperature = 1.0 if self._params.temperature is None else self._params.temperature
        token = int(best) if temperature < _GREEDY_BELOW else self._draw(((logits - peak) / temperature).exp_())

        self._sampled += 1
        self._counts[token] = self._counts.get(token, 0) + 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _adjusted(self, logits: Tensor) -> Tensor:
        params = self._params
        too_short = self._sampled < params.min_tokens
        counting = self._counts and (params.presence_penalty or params.frequency_penalty)
        if not (params.logit_bias or too_short or counting or self._seen or len(self._forbidden)):
            return logits

        logits = logits.clone()
        if params.logit_bias:
            logits[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
        if self._seen and (penalty := params.repetition_penalty):
            seen = torch.tensor(list(self._seen))
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if counting:
            counts = torch.tensor(list(self._counts.values()))
            logits[list(self._counts)] -= counts * params.frequency_penalty + params.presence_penalty
        logits[self._forbidden] = -math.inf
        if too_short:
            logits[self._stop_tokens] = -math.inf
        return logits

    def _draw(self, weights: Tensor) -> int:
        """Draw in proportion to `weights`, whose largest is 1, from the tokens that the filters keep."""
        params, tokens = self._params, None
        if params.min_p:
            weights[weights < params.min_p] = 0
        if params.top_k and 0 < params.top_k < len(weights):
            weights, tokens = weights.topk(params.top_k)
        if params.top_p is not None and params.top_p < 1:
            weights, kept = _nucleus(weights, params.top_p)
            tokens = kept if tokens is None else tokens[kept]

        running = weights.cumsum(0, dtype=torch.float64)
        index = int(torch.searchsorted(running, running[-1] * self._random.random(), right=True))
        return index if tokens is None else int(tokens[index])


def _nucleus(weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The fewest largest weights that make up `share` of the total, and their indices."""
    total = float(weights.sum())
    # Weights under this bound add up to less than the share left out, so they need not be sorted.
    candidates = (weights >= min(1.0, (1 - share) * total / len(weights))).nonzero()[:, 0]
    ordered, order = weights[candidates].sort(descending=True, stable=True)
    count = int(torch.searchsorted(ordered.cumsum(0, dtype=torch.float64), share * total)) + 1
    return ordered[:count], candidates[order[:count]]


def logprobs_of(logits: Tensor, token: int, alternatives: int) -> Logprobs:
    values = logits.log_softmax(0)
    top = values.topk(min(alternatives, len(values)))
    rank = int((values > values[token]).sum()) + 1
    return Logprobs(float(values[token]), rank, tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
