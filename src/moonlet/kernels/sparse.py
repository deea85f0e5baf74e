"""The definitions of sparse attention's ops in plain torch."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import PAGE_SIZE, Paging

_ROWS_AT_ONCE = 32  # bounds the memory of attention


def store_index_keys(
    cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
) -> None:
    """Only shapes decide what is launched, so a graph can hold it. All rows of a group write the same for the group."""
    size = cache.group_size
    dtype = cache.keys.dtype
    limit = torch.finfo(dtype).max
    pages = slots // PAGE_SIZE
    places = slots % PAGE_SIZE
    groups = places // size
    cache.raw_keys[pages, places] = raw_keys.float().clamp(-limit, limit).to(dtype)

    first_rows, is_begun_here = _group_member(slots, size, 0)
    group_cos_sin = torch.where(is_begun_here[:, None], cos_sin[first_rows].to(dtype), cache.cos_sin[pages, groups])
    cache.cos_sin[pages, groups] = group_cos_sin

    means = cache.raw_keys.unflatten(1, (-1, size))[pages, groups].float().mean(1)
    keys = F.rms_norm(means, [len(gain)], gain, eps)
    cos, sin = group_cos_sin.float().chunk(2, dim=1)
    a, b, rest = keys.tensor_split([cos.shape[1], 2 * cos.shape[1]], dim=1)
    keys = torch.cat((a * cos - b * sin, a * sin + b * cos, rest), dim=1)
    _, is_finished_here = _group_member(slots, size, size - 1)
    cache.keys[pages, groups] = torch.where(is_finished_here[:, None], keys.to(dtype), cache.keys[pages, groups])


def select_groups(q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
    size = cache.group_size
    per_page = PAGE_SIZE // size
    lengths = paging.lengths.tolist()
    all_groups = []
    all_lengths = []
    for pages, (start, stop) in zip(paging.page_table, pairwise(paging.query_starts.tolist()), strict=True):
        for row in range(start, stop):
            whole, tail = divmod(lengths[row], size)
            chosen = list(range(whole))
            if whole > count:
                keys = cache.keys[pages[: -(-whole // per_page)]].flatten(0, 1)[:whole]
                scores = (q[row].float() @ keys.float().T).relu().sum(0)
                chosen = sorted(scores.argsort(descending=True, stable=True)[:count].tolist())
            all_lengths.append(len(chosen) * size + tail)
            if tail:
                chosen.append(whole)
            padded = pages.new_tensor(chosen + chosen[-1:] * (count + 1 - len(chosen)))
            all_groups.append(pages[padded // per_page] * per_page + padded % per_page)
    return Selection(torch.stack(all_groups), paging.lengths.new_tensor(all_lengths))


def sparse_attention(
    q: Tensor, keys: Tensor, values: Tensor, selection: Selection, group_size: int, scale: float
) -> Tensor:
    """`keys` and `values` are `[slots, heads, width]`."""
    places = torch.arange(selection.groups.shape[1] * group_size, device=q.device)
    all_seen = places < selection.lengths[:, None]
    all_slots = selection.groups[:, places // group_size] * group_size + places % group_size
    all_slots = all_slots.where(all_seen, all_slots[:, :1])  # The others may hold NaN, which no mask removes.
    results = []
    for queries, slots, seen in zip(*(each.split(_ROWS_AT_ONCE) for each in (q, all_slots, all_seen)), strict=True):
        k, v = (stored.view(torch.uint8)[slots].view(stored.dtype).float() for stored in (keys, values))
        # t: query, s: key, h: cached head, g: query head within it, d: width
        scores = torch.einsum("thgd,tshd->thgs", queries.float().unflatten(1, (keys.shape[1], -1)), k) * scale
        weights = scores.masked_fill(~seen[:, None, None], -torch.inf).softmax(-1)
        results.append(torch.einsum("thgs,tshd->thgd", weights, v).flatten(1, 2))
    return torch.cat(results).contiguous()


def as_paging(selection: Selection) -> Paging:
    """Returns a paging whose pages are groups, and in which each token is a sequence. It is not for storing."""
    tokens = len(selection.lengths)
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=selection.lengths.device)
    return Paging(starts[:0], selection.lengths, starts, selection.groups, decoding=tokens)


def _group_member(slots: Tensor, size: int, member: int) -> tuple[Tensor, Tensor]:
    """Returns for each row the row of that member of its group, and whether the step has such a row."""
    distances = member - slots % size
    rows = (torch.arange(len(slots), device=slots.device) + distances).clamp(0, len(slots) - 1)
    return rows, slots[rows] == slots + distances
