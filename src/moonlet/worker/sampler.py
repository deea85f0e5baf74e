"""What one sequence needs for sampling: its settings, its random numbers, and what it has written so far."""

import copy
import math
import random
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from moonlet.common.errors import EngineError, MoonletError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.inputs.chat.guide import Allowed
from moonlet.worker.bad_words import BadWordNode
from moonlet.worker.rules import TokenRules
from moonlet.worker.sample import SamplingRow

_GREEDY_BELOW = 1e-5  # A lower temperature would overflow, and picks the best token anyway.
NUM_LIKELY_TOKENS = 8  # Even a head that estimates its logits gets this many of the best ones exactly.


class TokenCounts:
    """The tokens that a sequence has met, each once, and how often each stands in its output."""

    def __init__(self, sorted_prompt_tokens: bytes) -> None:
        self.tokens = array("i", sorted_prompt_tokens)
        self.counts = array("f", [0]) * len(self.tokens)
        self._num_from_prompt = len(self.tokens)
        self._later_indices: dict[int, int] = {}

    def add(self, token: int) -> None:
        index = bisect_left(self.tokens, token, hi=self._num_from_prompt)
        if index == self._num_from_prompt or self.tokens[index] != token:
            index = self._later_indices.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[index] += 1

    def copy(self) -> "TokenCounts":
        other = copy.copy(self)
        other.tokens = self.tokens[:]
        other.counts = self.counts[:]
        other._later_indices = self._later_indices.copy()
        return other


class Sampler:
    """Each position of the output has its own random number, so a seed means the same in any batch or draft."""

    def __init__(self, params: SamplingParams, rules: TokenRules, seed: int, prompt: Sequence[int] = ()) -> None:
        self.rules = rules
        self.length = 0  # The tokens accepted so far.
        self.allowed: Allowed | None = None  # What the sequence's grammar allows next, if it has one.
        self.took_preferred = False  # Whether the last token was taken as one of `Allowed.preferred`.
        self.open_bad_words: list[BadWordNode] = []  # The bad words whose start the output ends with.
        self._min_tokens = params.min_tokens

        temperature = 1.0 if params.temperature is None else params.temperature
        self._row = SamplingRow(
            temperature=temperature if temperature >= _GREEDY_BELOW else 0,
            min_p=params.min_p or 0,
            top_k=min(params.top_k, 2**31) if params.top_k and params.top_k > 0 else math.inf,
            top_p=1 if params.top_p is None else params.top_p,
            uniform=0,
        )
        self._random = random.Random(seed)
        self._uniforms = array("d")

        repetition_penalty = params.repetition_penalty or 1
        self.penalties = repetition_penalty, params.frequency_penalty or 0.0, params.presence_penalty or 0.0
        self.token_counts: TokenCounts | None = None
        if self.penalties != (1, 0, 0):
            # Only the repetition penalty counts the prompt.
            self.token_counts = TokenCounts(rules.distinct_tokens(prompt) if repetition_penalty != 1 else b"")

        has_long_bad_words = bool(rules.bad_word_nodes[0].children)
        self.has_rules = bool(self.token_counts or rules.biases_every_token or self._min_tokens or has_long_bad_words)
        flattens = temperature > 1 and self._row.top_k > NUM_LIKELY_TOKENS
        self.favours_unlikely_tokens = flattens or rules.selects_tokens

    @property
    def too_short(self) -> bool:
        return self.length < self._min_tokens

    def sampling_row(self, ahead: int = 0) -> SamplingRow:
        """Returns the settings for the next token, or for the one that is so many further `ahead`."""
        row = self._row
        if not row.temperature:
            return row
        position = self.length + ahead
        while len(self._uniforms) <= position:
            self._uniforms.append(self._random.random())
        return SamplingRow(row.temperature, row.min_p, row.top_k, row.top_p, self._uniforms[position])

    def accept(self, token: int) -> None:
        self.length += 1
        if not self.has_rules:
            return
        nodes = self.rules.bad_word_nodes
        self.open_bad_words = [
            nodes[node.children[token]] for node in (nodes[0], *self.open_bad_words) if token in node.children
        ]
        if self.token_counts:
            self.token_counts.add(token)

    def after(self, token: int) -> "Sampler":
        """Returns the sampler that this one would be if it accepted a draft token. The two share random numbers."""
        other = copy.copy(self)
        if self.token_counts:
            other.token_counts = self.token_counts.copy()
        other.accept(token)
        return other

    def explain_failure(self, vocabulary: int) -> MoonletError:
        """Says why no next token could be sampled: either the request has left none, or the model has failed."""
        possible = np.ones(vocabulary, bool)
        others = []
        if self.allowed:
            others.append("the grammar")
            possible[list(self.allowed.banned)] = False
            if self.allowed.only is not None:
                possible &= np.arange(vocabulary) == self.allowed.only
            if self.allowed.mask:
                bits = np.unpackbits(np.frombuffer(self.allowed.mask, np.uint8), count=vocabulary, bitorder="little")
                possible &= bits.astype(bool)

        rules = self.rules
        not_allowed: Any = np.setdiff1d(range(vocabulary), rules.allowed_tokens) if len(rules.allowed_tokens) else []
        ruled_out: dict[str, Any] = {
            "allowed_token_ids": not_allowed,
            "bad_words": [token for node in (rules.bad_word_nodes[0], *self.open_bad_words) for token in node.endings],
            "min_tokens": rules.early_stop_tokens if self.too_short else [],
        }
        for name, tokens in ruled_out.items():
            if not possible[tokens].any():
                continue
            possible[tokens] = False
            if not possible.any():
                together = f"together with {' and '.join(others)}, " if others else ""
                return RequestError(f"{together}it leaves no choice for token {self.length + 1} of the output", name)
            others.append(name)
        return EngineError("The model produced logits that are not finite numbers.")
