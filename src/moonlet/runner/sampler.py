"""From a row of logits to a token."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from moonlet.chat.guide import Allowed, Guide
from moonlet.errors import EngineError
from moonlet.sampling import Logprobs, SamplingParams

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow, and picks the best token anyway
_RULED_OUT = 1e30  # finite, so that rules which leave no token between them give way to a grammar


class Sampler:
    """One request's sampler. It has its own random numbers, so a seed means the same in any batch.

    The order is vLLM's: bias, penalties, grammar, temperature, min-p, top-k, top-p.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int] = (),
        stop_tokens: Collection[int] = (),
        forbidden: Sequence[Sequence[int]] = (),
        guide: Guide | None = None,
    ) -> None:
        """No run of tokens in `forbidden` is ever completed."""
        self._params, self._guide = params, guide
        self._random = random.Random(params.seed)
        self._stop_tokens = list(stop_tokens)
        self._seen = set(prompt) if params.repetition_penalty not in (None, 1) else None
        self._reply: list[int] = []
        self._counts: Counter[int] = Counter()

        endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in filter(None, forbidden):
            endings[tuple(start)].append(last)
        self._endings = {start: torch.tensor(tokens) for start, tokens in endings.items()}
        self._start_lengths = {len(start) for start in endings}

    def sample(self, logits: Tensor) -> int:
        """Pick the next token. `logits` is left as it was."""
        logits = self._adjusted(logits)
        if not math.isfinite(logits.numpy()[best := _argmax(logits)]):
            raise EngineError("The model produced logits that are not finite numbers.")
        if self._guide:
            logits = _restricted(logits, self._guide.allowed(best))
            best = _argmax(logits)
        temperature = 1.0 if self._params.temperature is None else self._params.temperature
        token = best if temperature < _GREEDY_BELOW else self._draw(((logits - logits[best]) / temperature).exp_())

        self._reply.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _adjusted(self, logits: Tensor) -> Tensor:
        params, reply = self._params, self._reply
        too_short = len(reply) < params.min_tokens
        counting = reply and (params.presence_penalty or params.frequency_penalty)
        if not (params.logit_bias or params.allowed_token_ids or too_short or counting or self._seen or self._endings):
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
        if allowed := list(params.allowed_token_ids or ()):
            logits[torch.ones_like(logits, dtype=torch.bool).index_fill_(0, torch.tensor(allowed), False)] -= _RULED_OUT
        for length in self._start_lengths:
            if (endings := self._endings.get(tuple(reply[-length:]) if length else ())) is not None:
                logits[endings] -= _RULED_OUT
        if too_short:
            logits[self._stop_tokens] -= _RULED_OUT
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


def _argmax(logits: Tensor) -> int:
    """The first NaN if there is one. NumPy's search is vectorized, and several times as fast as torch's."""
    return int(logits.numpy().argmax())


def _restricted(logits: Tensor, allowed: Allowed) -> Tensor:
    values = logits.numpy()
    if allowed.mask is not None:
        bits = np.unpackbits(np.frombuffer(allowed.mask, np.uint8), count=len(values), bitorder="little")
        return torch.from_numpy(np.where(bits.view(bool), values, np.float32(-np.inf)))
    if allowed.only is not None:
        return torch.full_like(logits, -math.inf).index_fill_(0, torch.tensor(allowed.only), 0)
    return logits.index_fill(0, torch.tensor(allowed.banned), -math.inf) if allowed.banned else logits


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
