"""The tokens that a request favours or rules out, in a form whose cost in a step does not grow with their number."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moonlet.common.sampling import SamplingParams
from moonlet.kernels.transfer import upload
from moonlet.worker.bad_words import BadWordNode


@dataclass(init=False, eq=False)
class TokenRules:
    """It is made on the caller's thread, may be sent to another process, and is shared by a request's sequences."""

    biased_tokens: NDArray[np.int32]
    biases: NDArray[np.float32]
    allowed_tokens: NDArray[np.int32]  # If it is empty, all are allowed.
    early_stop_tokens: NDArray[np.int32]  # These are ruled out until `min_tokens` have been written.
    bad_word_nodes: list[BadWordNode]  # The first is the root.
    biases_every_token: bool  # Whether `bias` has an effect even after `min_tokens`.
    _bias_vectors: dict[bool, Any]
    _distinct_prompt_tokens: bytes

    def __init__(
        self, params: SamplingParams, stop_tokens: Collection[int] = (), bad_word_nodes: Sequence[BadWordNode] = ()
    ) -> None:
        self.biased_tokens = _int32(params.logit_bias)
        self.biases = np.fromiter(params.logit_bias.values(), np.float32)
        self.allowed_tokens = _int32(sorted(set(params.allowed_token_ids or ())))
        self.early_stop_tokens = _int32(stop_tokens if params.min_tokens else ())
        self.bad_word_nodes = list(bad_word_nodes) or [BadWordNode()]
        self.biases_every_token = bool(len(self.biases) or len(self.allowed_tokens) or self.bad_word_nodes[0].endings)
        self._bias_vectors = {}
        self._distinct_prompt_tokens = b""

    @property
    def selects_tokens(self) -> bool:
        """Whether the request can make a token likely that the model finds unlikely."""
        return bool(len(self.allowed_tokens) or (self.biases > 0).any())

    def distinct_tokens(self, prompt: Sequence[int]) -> bytes:
        """Returns the tokens of the request's prompt as int32, sorted and each once."""
        if not self._distinct_prompt_tokens:
            self._distinct_prompt_tokens = np.unique(_int32(prompt)).tobytes()
        return self._distinct_prompt_tokens

    def bias(self, logits: Tensor, too_short: bool) -> Tensor:
        """Returns what to add to a row of logits. A sequence that is `too_short` may not stop."""
        if too_short not in self._bias_vectors:
            bias = np.full(len(logits), -math.inf if len(self.allowed_tokens) else 0, np.float32)
            bias[self.allowed_tokens] = 0
            bias[self.biased_tokens] += self.biases
            bias[self.bad_word_nodes[0].endings] = -math.inf
            if too_short:
                bias[self.early_stop_tokens] = -math.inf
            self._bias_vectors[too_short] = upload(bias, logits.device)
        vector: Tensor = self._bias_vectors[too_short]
        return vector


def _int32(tokens: Iterable[int]) -> NDArray[np.int32]:
    return np.fromiter(tokens, np.int32)
