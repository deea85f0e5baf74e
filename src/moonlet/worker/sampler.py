"""What a reply does to its logits before a token is drawn: bias, then penalties, then its grammar."""

import math
import random
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.common.sampling import SamplingParams
from moonlet.inputs.chat.guide import Allowed
from moonlet.kernels.transfer import upload
from moonlet.worker.draw import NOT_FINITE, Rule
from moonlet.worker.rules import RULED_OUT, Node, TokenRules

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow, and picks the best token anyway
# For each byte of a grammar's mask, what to add to the logits of its eight tokens.
_MASKS = np.array([[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)], np.float32)


class Sampler:
    """It has its own random numbers, so a seed means the same in any batch."""

    def __init__(self, params: SamplingParams, rules: TokenRules, seed: int, prompt: Sequence[int] = ()) -> None:
        self.allowed: Allowed | None = None  # the guide's word on the next token
        self.preferred = False  # whether the last token was taken as one of `Allowed.preferred`
        self.rules, self._min_tokens, self._length = rules, params.min_tokens, 0
        self.seed, self._chance = seed, random.Random(seed).random
        temperature = 1.0 if params.temperature is None else params.temperature
        self._filters = (
            temperature if temperature >= _GREEDY_BELOW else 0,
            params.min_p or 0,
            min(params.top_k, 2**31) if params.top_k and params.top_k > 0 else math.inf,
            1 if params.top_p is None else params.top_p,
        )
        self._greedy = None if self._filters[0] else Rule(*self._filters, 0)

        self.penalties = params.repetition_penalty or 1, params.frequency_penalty, params.presence_penalty
        self._penalized = self.penalties != (1, 0, 0)
        # The tokens met so far, each once, and how often each stands in the reply. The prompt's come first, in order.
        self.seen = array("i", rules.distinct(prompt) if self.penalties[0] != 1 else b"")
        self.counts = array("f", bytes(4 * len(self.seen)))
        self._of_prompt, self._later = len(self.seen), dict[int, int]()
        self.begun: list[Node] = []  # the forbidden runs whose start the reply ends with
        self.adjusts = bool(self._penalized or rules.always_biased or self._min_tokens or rules.trie[0].children)

    @property
    def too_short(self) -> bool:
        return self._length < self._min_tokens

    def rule(self) -> Rule:
        return self._greedy or Rule(*self._filters, self._chance())

    def accept(self, token: int) -> None:
        if token == NOT_FINITE:
            raise EngineError("The model produced logits that are not finite numbers.")
        if not self.adjusts:
            return
        self._length += 1
        trie = self.rules.trie
        self.begun = [trie[node.children[token]] for node in (trie[0], *self.begun) if token in node.children]
        if self._penalized:
            place = bisect_left(self.seen, token, hi=self._of_prompt)
            if place == self._of_prompt or self.seen[place] != token:
                place = self._later.setdefault(token, len(self.seen))
            if place == len(self.seen):
                self.seen.append(token)
                self.counts.append(0)
            self.counts[place] += 1


def adjust(logits: Tensor, samplers: Sequence[Sampler]) -> None:
    """Turn `[samplers, vocabulary]` logits into the scores to draw from, in place. Rows share most calls."""
    if ruled := {row: sampler for row, sampler in enumerate(samplers) if sampler.adjusts}:
        for row, sampler in ruled.items():
            if sampler.too_short or sampler.rules.always_biased:
                (own := logits[row]).add_(sampler.rules.bias(own, sampler.too_short))
        _penalize(logits, {row: sampler for row, sampler in ruled.items() if sampler.seen})
        endings = [(row, token) for row, each in ruled.items() for node in each.begun for token in node.endings]
        _fill(logits, endings, -RULED_OUT)
    if guided := {row: _resolved(logits, row, s, s.allowed) for row, s in enumerate(samplers) if s.allowed}:
        _restrict(logits, guided)


def _penalize(logits: Tensor, samplers: dict[int, Sampler]) -> None:
    if not samplers:
        return
    send, sizes = partial(upload, device=logits.device), [len(sampler.seen) for sampler in samplers.values()]
    places = send(np.repeat([*samplers], sizes)), send(np.concatenate([s.seen for s in samplers.values()]))
    counts = send(np.concatenate([sampler.counts for sampler in samplers.values()]))
    penalties = np.array([sampler.penalties for sampler in samplers.values()], np.float32)
    repetition, frequency, presence = send(penalties.T.repeat(sizes, 1))
    values = logits[places]
    values = (values / repetition).where(values > 0, values * repetition)
    logits[places] = values - (counts * frequency + counts.sign() * presence)


def _resolved(logits: Tensor, row: int, sampler: Sampler, allowed: Allowed) -> Allowed:
    """Asking for the best token stalls a GPU, but only once or twice in a reply."""
    best = int(logits[row].argmax()) if allowed.preferred else None
    sampler.preferred = best in allowed.preferred
    return Allowed(only=best) if sampler.preferred else allowed


def _restrict(logits: Tensor, guided: dict[int, Allowed]) -> None:
    send = partial(upload, device=logits.device)
    _fill(logits, [(row, token) for row, allowed in guided.items() for token in allowed.banned], -math.inf)
    if forced := [(row, allowed.only) for row, allowed in guided.items() if allowed.only is not None]:
        logits.index_fill_(0, send([row for row, _ in forced]), -math.inf)
        _fill(logits, forced, 0)
    if masks := {row: np.frombuffer(allowed.mask, np.uint8) for row, allowed in guided.items() if allowed.mask}:
        additions = F.embedding(send(np.stack([*masks.values()])).int(), send(_MASKS)).flatten(1)
        logits.index_add_(0, send([*masks]), additions[:, : logits.shape[1]])


def _fill(logits: Tensor, places: Sequence[tuple[int, int]], value: float) -> None:
    if places:
        width = logits.shape[1]
        logits.view(-1).index_fill_(0, upload([row * width + token for row, token in places], logits.device), value)
