"""The scores that a token is sampled from, for trainers that correct for the sampler."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.transfer import upload
from moonlet.worker.sample import SamplingRow, kept_tokens


def is_filtered(row: SamplingRow) -> bool:
    return bool(row.temperature) and (row.min_p > 0 or row.top_k < math.inf or row.top_p < 1)


def processed_logits(scores: Tensor, rows: Sequence[SamplingRow], tokens: Tensor) -> Tensor:
    """Divides each row by its temperature, and rules out the tokens that min-p, top-k and top-p do not keep.

    A row with a temperature of 0 stays as it is, as in vLLM. `tokens` are those that were sampled.
    """
    settings = upload(np.array(rows, np.float64), scores.device)
    temperature = settings[:, :1].float()
    logits = scores / temperature.where(temperature > 0, 1)
    if not any(map(is_filtered, rows)):
        return logits
    kept = _kept_on_host(scores, rows) if scores.is_cpu else _kept_on_device(logits, settings)
    # A GPU's sampler adds in another order, so it may have drawn the line one token further.
    kept.scatter_(1, tokens.clamp(min=0)[:, None], True)
    return logits.masked_fill_(~kept, -math.inf)


def _kept_on_host(scores: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    kept = np.ones(scores.shape, bool)
    for own_kept, own_scores, row in zip(kept, scores.numpy(), rows, strict=True):
        if is_filtered(row) and math.isfinite(own_scores.max()):
            own_kept[:] = False
            own_kept[kept_tokens(own_scores, row)] = True
    return torch.from_numpy(kept)


def _kept_on_device(logits: Tensor, settings: Tensor) -> Tensor:
    temperature, min_p, top_k, top_p, _ = settings.split(1, dim=1)
    ranked, order = (logits - logits.amax(1, keepdim=True)).exp().sort(dim=1, descending=True, stable=True)
    kept = (ranked >= min_p.float()) & (torch.arange(logits.shape[1], device=logits.device) < top_k)
    weights = ranked * kept
    running = weights.cumsum(1, dtype=torch.float64)
    kept &= (running - weights < top_p * running[:, -1:]) | (top_p == 1)
    return kept.scatter(1, order, kept) | (temperature == 0)
