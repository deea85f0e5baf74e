"""What one request does to its logits before a token is drawn: bias, then penalties, then its grammar."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor

from moonlet.chat.guide import Allowed, Guide
from moonlet.errors import EngineError
from moonlet.kernels.transfer import upload
from moonlet.runner.draw import NOT_FINITE, Rule
from moonlet.sampling import SamplingParams

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow, and picks the best token anyway
_RULED_OUT = 1e30  # finite, so that rules which leave no token between them give way to a grammar


class Sampler:
    """It has its own random numbers, so a seed means the same in any batch."""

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

        temperature = 1.0 if params.temperature is None else params.temperature
        self._filters = (
            temperature if temperature >= _GREEDY_BELOW else 0,
            params.min_p or 0,
            min(params.top_k, 2**31) if params.top_k and params.top_k > 0 else math.inf,
            1 if params.top_p is None else params.top_p,
        )
        endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in filter(None, forbidden):
            endings[tuple(start)].append(last)
        self._endings = {start: np.array(tokens, np.int64) for start, tokens in endings.items()}
        self._start_lengths = {len(start) for start in endings}

    def scores(self, logits: Tensor) -> Tensor:
        """What to draw the next token from. `logits` is left as it was."""
        scores = self._adjusted(logits)
        return _restricted(scores, self._guide.allowed(lambda: int(scores.argmax()))) if self._guide else scores

    def rule(self) -> Rule:
        return Rule(*self._filters, self._random.random())

    def accept(self, token: int) -> None:
        if token == NOT_FINITE:
            raise EngineError("The model produced logits that are not finite numbers.")
        self._reply.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)

    def _adjusted(self, logits: Tensor) -> Tensor:
        params, reply = self._params, self._reply
        too_short = len(reply) < params.min_tokens
        counting = reply and (params.presence_penalty or params.frequency_penalty)
        if not (params.logit_bias or params.allowed_token_ids or too_short or counting or self._seen or self._endings):
            return logits

        def at(tokens: Iterable[int]) -> Tensor:
            return upload(np.fromiter(tokens, np.int64), logits.device)

        def amounts(values: Iterable[float]) -> Tensor:
            return upload(np.fromiter(values, np.float32), logits.device)

        logits = logits.clone()
        if params.logit_bias:
            logits[at(params.logit_bias)] += amounts(params.logit_bias.values())
        if self._seen and (penalty := params.repetition_penalty):
            values = logits[seen := at(self._seen)]
            logits[seen] = (values / penalty).where(values > 0, values * penalty)
        if counting:
            counts = amounts(self._counts.values())
            logits[at(self._counts)] -= counts * params.frequency_penalty + params.presence_penalty
        if params.allowed_token_ids:
            logits -= logits.new_full(logits.shape, _RULED_OUT).index_fill_(0, at(params.allowed_token_ids), 0)
        for length in self._start_lengths:
            if (endings := self._endings.get(tuple(reply[-length:]) if length else ())) is not None:
                logits[upload(endings, logits.device)] -= _RULED_OUT
        if too_short:
            logits[at(self._stop_tokens)] -= _RULED_OUT
        return logits


def _restricted(scores: Tensor, allowed: Allowed) -> Tensor:
    if allowed.mask is not None:
        bits = np.unpackbits(np.frombuffer(allowed.mask, np.uint8), count=len(scores), bitorder="little")
        return scores.where(upload(bits.view(bool), scores.device), -math.inf)
    if allowed.only is not None:
        return scores.new_full(scores.shape, -math.inf).index_fill_(0, upload([allowed.only], scores.device), 0)
    return scores.index_fill(0, upload(allowed.banned, scores.device), -math.inf) if allowed.banned else scores
