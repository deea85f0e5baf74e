"""The definitions of a recurrent layer's ops, token by token in plain torch."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.state_batch import StateBatch

L2_EPS = 1e-6  # added to the sum of squares of a query or a key
LEAST_LOG_DECAY = -40.0  # A fast kernel need not tell smaller ones apart, since they leave nothing of the state.
MAX_TAPS = 16  # of a causal convolution


class Decay(NamedTuple):
    """How fast the delta rule forgets. A head has one decay, or one for each of its key dimensions."""

    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads, 1 or key width]
    lower_bound: float | None = None  # If set, the logarithm lies between this negative number and 0.

    def logarithm(self, a: Tensor) -> Tensor:
        """Takes a projection's `[..., value heads, 1 or key width]`."""
        rate = self.a_log.exp()[:, None]
        if self.lower_bound is None:
            return -rate * F.softplus(a + self.dt_bias)
        return self.lower_bound * torch.sigmoid(rate * (a + self.dt_bias))


class DeltaInputs(NamedTuple):
    """A step's rows for the delta rule. Consecutive value heads share a head of queries and keys.

    Each token's heads are adjacent in memory.
    """

    q: Tensor  # [tokens, key heads, key width], of any length
    k: Tensor  # the same
    v: Tensor  # [tokens, value heads, value width]
    a: Tensor  # [tokens, value heads, 1 or key width]: what `Decay` takes
    b: Tensor  # [tokens, value heads]: the logit of beta, which is how strongly a token is written


def prepared(inputs: DeltaInputs, decay: Decay) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns queries, keys, values, the decays' logarithms and betas, each as float32 `[tokens, value heads, ...]`."""
    q, k, v, a, b = (rows.float() for rows in inputs)

    def unit(x: Tensor) -> Tensor:
        x = x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS)
        return x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)

    return unit(q) * q.shape[2] ** -0.5, unit(k), v, decay.logarithm(a), b.sigmoid()[..., None]


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
    taps = len(weight)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    for rows, slot, num_kept in _sequences(batch):
        inputs = torch.cat((history[slot], x[rows.start : rows.stop].float()))
        out[rows.start : rows.stop] = F.silu((inputs.unfold(0, taps, 1) * weight.T).sum(2))
        history[slot] = inputs[num_kept : num_kept + taps - 1]
    return out


def delta_rule(inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
    q, k, v, log_decay, beta = prepared(inputs, decay)
    out = torch.empty_like(inputs.v, memory_format=torch.contiguous_format)
    for rows, slot, num_kept in _sequences(batch):
        state = states[slot]  # h: head, k: key dimension, v: value dimension
        for count, row in enumerate(rows, 1):
            state = state * log_decay[row].exp()[:, :, None]
            change = beta[row] * (v[row] - torch.einsum("hkv,hk->hv", state, k[row]))
            state = state + torch.einsum("hk,hv->hkv", k[row], change)
            out[row] = torch.einsum("hkv,hk->hv", state, q[row])
            if count == num_kept:
                states[slot] = state
    return out


def _sequences(batch: StateBatch) -> Iterator[tuple[range, int, int]]:
    """Gives the rows, the slot and `num_kept` of each sequence that has rows."""
    bounds = pairwise(batch.query_starts.tolist())
    for (start, stop), slot, num_kept in zip(bounds, batch.slots.tolist(), batch.num_kept.tolist(), strict=True):
        if start < stop:
            yield range(start, stop), slot, num_kept
