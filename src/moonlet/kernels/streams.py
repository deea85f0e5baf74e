"""The definitions of the ops on a residual of several streams, in plain torch. A graph can hold them."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_MATCH = 1e-6  # A smaller match counts as this much under the square root of `gate_by_match`.


def stream_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), [x.shape[2]], None, eps) * gain


def mix_streams(x: Tensor, logits: Tensor) -> Tensor:
    return (x.float() * logits.float().sigmoid()).sum(1)


def add_to_streams(streams: Tensor, branch: Tensor, logits: Tensor) -> None:
    streams.addcmul_(2 * logits.float().sigmoid()[:, :, None], branch.float()[:, None])
    branch.zero_()


def gate_by_match(queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
    matches = (queries.float() * keys.float()).sum(2, keepdim=True) / queries.shape[2] ** 0.5
    return torch.sigmoid(matches.sign() * matches.abs().clamp(min=LEAST_MATCH).sqrt()) * value.float()[:, None]
