"""A recurrent layer's ops in torch's own kernels. Only shapes decide what is launched, so a graph can hold them.

The delta rule has the chunked form that `gpu/delta_rule.py` describes. A decoded token is a chunk of one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.recurrent import LEAST_LOG_DECAY, Decay, DeltaInputs, prepared
from moonlet.kernels.state_batch import StateBatch

CHUNK = 64  # tokens. It is a power of two, and more than a sequence has tentative rows.
_CHUNKS_AT_ONCE = 32  # bounds the memory


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
    taps = len(weight)
    starts = batch.query_starts[:-1].long()
    # Each sequence's history is put in front of its rows, so that one convolution over them all is right for each.
    first_places = starts + (taps - 1) * torch.arange(len(starts), device=x.device)
    rows = torch.arange(len(x), device=x.device)
    sequences = torch.searchsorted(starts, rows, right=True) - 1
    windows = rows + (taps - 1) * sequences  # where the inputs of each row's output begin
    history_places = first_places[:, None] + torch.arange(taps - 1, device=x.device)
    inputs = history.new_empty((len(x) + history_places.numel(), x.shape[1]))
    inputs[history_places] = history.index_select(0, batch.slots)
    inputs[windows + taps - 1] = x.float()

    sums = inputs[windows] * weight[0]
    for tap in range(1, taps):
        sums.addcmul_(inputs[windows + tap], weight[tap])
    _write_states(history, batch.slots, inputs[history_places + batch.num_kept[:, None]], batch.num_kept)
    return F.silu(sums).to(x.dtype)


def delta_rule(inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
    """A sequence's first chunk is its short one. So its tentative rows all lie in its last chunk."""
    tokens = prepared(inputs, decay)
    num_rows = len(inputs.v)
    out = states.new_zeros((num_rows + 1, *inputs.v.shape[1:]))  # The last row takes what pads a chunk.
    starts = batch.query_starts[:-1].long()
    lengths = batch.query_starts.diff().long()
    kept_stops = starts + batch.num_kept
    decoding_size = 1 << (batch.decoding_length - 1).bit_length()
    later_chunks = (lengths - 1).clamp(min=0) // CHUNK
    first_stops = starts + lengths - later_chunks * CHUNK

    # The first chunks of many sequences go side by side.
    for first, stop, size in (0, batch.decoding, min(decoding_size, CHUNK)), (batch.decoding, len(starts), CHUNK):
        for begin in range(first, stop, _CHUNKS_AT_ONCE):
            some = slice(begin, min(begin + _CHUNKS_AT_ONCE, stop))
            chunks = _chunks(tokens, starts[some], first_stops[some], kept_stops[some], size)
            updated = chunks.advance(states.index_select(0, batch.slots[some]), out)
            _write_states(states, batch.slots[some], updated, batch.num_kept[some])

    # The later ones go one after the other. The rows have room for this many, of which the last may be empty.
    has_prompts = batch.decoding < len(starts) or decoding_size > CHUNK
    count = (num_rows - 1) // CHUNK if has_prompts else 0
    ends = later_chunks.cumsum(0)
    for begin in range(0, count, _CHUNKS_AT_ONCE):
        numbers = torch.arange(begin, min(begin + _CHUNKS_AT_ONCE, count), device=out.device)
        owners = torch.searchsorted(ends, numbers, right=True).clamp(max=len(ends) - 1)
        chunk_starts = first_stops[owners] + (numbers - (ends - later_chunks)[owners]) * CHUNK
        chunk_stops = torch.where(numbers < ends[-1], chunk_starts + CHUNK, chunk_starts)
        chunks = _chunks(tokens, chunk_starts, chunk_stops, kept_stops[owners], CHUNK)
        for index, slot in enumerate(batch.slots[owners].long().split(1)):
            chunk = _Chunks(*(tensor[index : index + 1] for tensor in chunks))
            states.index_copy_(0, slot, chunk.advance(states.index_select(0, slot), out))
    return out[:num_rows].to(inputs.v.dtype)


class _Chunks(NamedTuple):
    """All of some chunks that does not depend on the state S. Each tensor but `rows` is `[chunks, heads, ...]`."""

    rows: Tensor  # [chunks, tokens]: where the outputs go
    changes: Tensor  # U, if S were zeros
    recalling: Tensor  # times S, this is what S takes away from that
    queries: Tensor  # decayed from the start of the chunk
    scores: Tensor  # [tokens, tokens]: how much each query reads of each row of U
    kept_keys: Tensor  # [key width, tokens]: decayed up to the last row that is kept, and zeros after it
    kept_decay: Tensor  # [1 or key width, 1]

    def advance(self, states: Tensor, out: Tensor) -> Tensor:
        """Writes the outputs, and returns the new states."""
        changes = self.changes - self.recalling @ states
        out[self.rows] = (self.queries @ states + self.scores @ changes).transpose(1, 2)
        return torch.addcmul(self.kept_keys @ changes, self.kept_decay, states)


def _chunks(tokens: Sequence[Tensor], starts: Tensor, stops: Tensor, kept_stops: Tensor, size: int) -> _Chunks:
    """Chunk n has the rows from starts[n] to stops[n], and then zeros, which do nothing."""
    num_rows = len(tokens[0])
    rows = starts[:, None] + torch.arange(size, device=starts.device)
    real = rows < stops[:, None]
    sources = rows.clamp(max=num_rows - 1)
    q, k, v, log_decay, beta = (x[sources].where(real[..., None, None], 0).transpose(1, 2) for x in tokens)
    log_decay = log_decay.clamp(min=LEAST_LOG_DECAY)

    scores = torch.diag_embed((q * k).sum(3))
    inverse = torch.eye(size, device=q.device).expand_as(scores)
    i = torch.arange(size, device=q.device)[:, None]
    j = i.T
    for level in range(size.bit_length() - 1):
        # This joins pairs of blocks of 2^level tokens. Measured from the token between the two, no decay exceeds 1.
        middle = (((i >> level) | 1) << level) - 1
        passed = (j > i.minimum(middle)) & (j <= i.maximum(middle))
        joined = (((i ^ j) >> level) == 1) & (i > j)
        decay = (passed.float() @ log_decay).exp()
        keys = k * decay
        scores = torch.where(joined, (q * decay) @ keys.mT, scores)
        inverse = inverse - inverse @ (beta * (keys @ keys.mT)).where(joined, 0) @ inverse

    from_start = log_decay.cumsum(2).exp()
    is_kept = (rows < kept_stops[:, None])[:, None, :, None]
    kept_log_decay = log_decay.where(is_kept, 0)
    to_end = ((j > i).float() @ kept_log_decay).exp()
    return _Chunks(
        rows=rows.where(real, num_rows),
        changes=inverse @ (beta * v),
        recalling=inverse @ (beta * from_start * k),
        queries=q * from_start,
        scores=scores,
        kept_keys=(k * to_end).where(is_kept, 0).mT,
        kept_decay=kept_log_decay.sum(2).exp()[..., None],
    )


def _write_states(states: Tensor, slots: Tensor, updated: Tensor, num_kept: Tensor) -> None:
    """A sequence that keeps nothing may name any slot. It repeats another's write, so that no two writes differ."""
    writers = torch.where(num_kept > 0, torch.arange(len(slots), device=slots.device), num_kept.argmax())
    states.index_copy_(0, slots[writers].long(), updated[writers])
