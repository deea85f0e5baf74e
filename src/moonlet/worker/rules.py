"""The tokens that a request favours or rules out, in a form whose cost in a step does not grow with their number."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moonlet.common.sampling import SamplingParams
from moonlet.kernels.transfer import upload

RULED_OUT = 1e30  # finite, so that rules which leave no token between them give way to a grammar


@dataclass
class Node:
    """Of a trie of forbidden runs of tokens."""

    children: dict[int, int] = field(default_factory=dict)  # by token, the node's number
    endings: list[int] = field(default_factory=list)  # the tokens that would complete a run here


@dataclass(init=False, eq=False)
class TokenRules:
    """It is made on the caller's thread, and shared by a request's replies."""

    _biased: NDArray[np.int32]
    _biases: NDArray[np.float32]
    _allowed: NDArray[np.int32]
    _stop_tokens: NDArray[np.int32]
    trie: list[Node]
    always_biased: bool
    _vectors: dict[bool, Any]
    _distinct: bytes

    def __init__(
        self, params: SamplingParams, stop_tokens: Collection[int] = (), forbidden: Iterable[Sequence[int]] = ()
    ) -> None:
        """No run of tokens in `forbidden` is ever completed."""
        self._biased, self._biases = _array(params.logit_bias), np.fromiter(params.logit_bias.values(), np.float32)
        self._allowed = np.unique(_array(params.allowed_token_ids or ()))
        self._stop_tokens = _array(stop_tokens if params.min_tokens else ())
        self.trie = [Node()]
        for *start, last in filter(None, forbidden):
            node = self.trie[0]
            for token in start:
                if node.children.setdefault(token, len(self.trie)) == len(self.trie):
                    self.trie.append(Node())
                node = self.trie[node.children[token]]
            node.endings.append(last)
        self.always_biased = bool(len(self._biased) or len(self._allowed) or self.trie[0].endings)
        self._vectors = {}
        self._distinct = b""

    def distinct(self, prompt: Sequence[int]) -> bytes:
        """The tokens of the request's prompt, each once and in order, as int32."""
        self._distinct = self._distinct or np.unique(_array(prompt)).tobytes()
        return self._distinct

    def bias(self, logits: Tensor, too_short: bool) -> Tensor:
        """What to add to a row of logits. A reply that is `too_short` may not stop."""
        if too_short not in self._vectors:
            bias = np.full(len(logits), -RULED_OUT if len(self._allowed) else 0, np.float32)
            bias[self._allowed] = 0
            bias[self._biased] += self._biases
            bias[self.trie[0].endings] -= RULED_OUT
            if too_short:
                bias[self._stop_tokens] -= RULED_OUT
            self._vectors[too_short] = upload(bias, logits.device)
        return self._vectors[too_short]


def _array(tokens: Iterable[int]) -> NDArray[np.int32]:
    return np.fromiter(tokens, np.int32)
