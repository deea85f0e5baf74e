"""Turns logits into the scores to sample from: first biases, then penalties and bad words, then grammars."""

import math
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from moonlet.inputs.chat.guide import Allowed
from moonlet.kernels.transfer import upload
from moonlet.worker.sampler import Sampler

# For each value of a byte of a grammar's mask, this is what to add to the logits of its eight tokens.
_MASK_BYTES = np.array([[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)], np.float32)


def process_logits(logits: Tensor, samplers: Sequence[Sampler]) -> None:
    """Changes `[samplers, vocabulary]` in place. What one rule has ruled out, no other brings back."""
    with_rules = {row: sampler for row, sampler in enumerate(samplers) if sampler.has_rules}
    if with_rules:
        _add_biases(logits, with_rules)
        _apply_penalties(logits, with_rules)
        endings = [
            (row, token)
            for row, sampler in with_rules.items()
            for node in sampler.open_bad_words
            for token in node.endings
        ]
        _rule_out(logits, endings)
    allowed = {row: _resolve_preferred(logits, row, sampler) for row, sampler in enumerate(samplers) if sampler.allowed}
    if allowed:
        _apply_grammars(logits, allowed)


def _add_biases(logits: Tensor, samplers: dict[int, Sampler]) -> None:
    for row, sampler in samplers.items():
        if sampler.too_short or sampler.rules.biases_every_token:
            own = logits[row]
            own.add_(sampler.rules.bias(own, sampler.too_short))


def _apply_penalties(logits: Tensor, samplers: dict[int, Sampler]) -> None:
    """The tokens that all rows have met are laid end to end, so the number of calls does not grow with the batch."""
    met = {row: each.token_counts for row, each in samplers.items() if each.token_counts and each.token_counts.tokens}
    if not met:
        return
    device = logits.device
    sizes = [len(each.tokens) for each in met.values()]
    rows = upload(np.repeat(list(met), sizes), device)
    tokens = upload(np.concatenate([each.tokens for each in met.values()]), device)
    counts = upload(np.concatenate([each.counts for each in met.values()]), device)
    penalties = np.array([samplers[row].penalties for row in met], np.float32)
    repetition, frequency, presence = upload(penalties.T.repeat(sizes, 1), device)

    values = logits[rows, tokens]
    values = (values / repetition).where(values > 0, values * repetition)
    logits[rows, tokens] = values - (counts * frequency + counts.sign() * presence)


def _resolve_preferred(logits: Tensor, row: int, sampler: Sampler) -> Allowed:
    """Asking for the best token stalls a GPU, but only once or twice in a sequence."""
    assert sampler.allowed
    best = int(logits[row].argmax()) if sampler.allowed.preferred else None
    sampler.took_preferred = best in sampler.allowed.preferred
    return Allowed(only=best) if sampler.took_preferred else sampler.allowed


def _apply_grammars(logits: Tensor, allowed_by_row: dict[int, Allowed]) -> None:
    device = logits.device
    _rule_out(logits, [(row, token) for row, allowed in allowed_by_row.items() for token in allowed.banned])

    forced = [(row, allowed.only) for row, allowed in allowed_by_row.items() if allowed.only is not None]
    if forced:
        places = _flat_indices(logits, forced)
        kept = logits.view(-1)[places]
        logits.index_fill_(0, upload([row for row, _ in forced], device), -math.inf)
        logits.view(-1)[places] = kept

    masks = {row: np.frombuffer(allowed.mask, np.uint8) for row, allowed in allowed_by_row.items() if allowed.mask}
    if masks:
        mask_bytes = upload(np.stack(list(masks.values())), device).int()
        additions = F.embedding(mask_bytes, upload(_MASK_BYTES, device)).flatten(1)
        logits.index_add_(0, upload(list(masks), device), additions[:, : logits.shape[1]])


def _rule_out(logits: Tensor, places: Sequence[tuple[int, int]]) -> None:
    if places:
        logits.view(-1).index_fill_(0, _flat_indices(logits, places), -math.inf)


def _flat_indices(logits: Tensor, places: Sequence[tuple[int, int]]) -> Tensor:
    vocabulary = logits.shape[1]
    return upload([row * vocabulary + token for row, token in places], logits.device)
