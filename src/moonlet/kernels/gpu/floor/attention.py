"""The floor's attention. A tile of queries gathers its sequence's keys, and meets them in SDPA or in two products.

No length is read on the host. Every tile takes as many keys as the longest sequence may have, and masks the rest.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.floor.bounds import StepBounds
from moonlet.kernels.gpu.floor.products import Products
from moonlet.kernels.gpu.floor.ragged import Blocks, cut_into_blocks
from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.reference import SlotCache

SCORES_AT_ONCE = 2**25  # or elements of a mask. Gathered keys may have four times as many.
SDPA_FROM_TOKENS = 16  # in a tile. SDPA does not split keys, so it needs many queries to fill a card.
_LARGEST_TILE = 512
# cuDNN's attention is left out, since it builds a plan for each new shape, and prompts come in all sizes.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
    sharing = q.shape[1] // k.shape[1]
    keys = k.transpose(0, 1)[None].contiguous()
    values = v.transpose(0, 1)[None].contiguous()
    positions = torch.arange(len(k), device=q.device)
    at_once = max(1, 4 * SCORES_AT_ONCE // (sharing * len(k)))
    results = []
    for queries, begin, end in zip(q.split(at_once), begins.split(at_once), ends.split(at_once), strict=True):
        visible = (positions >= begin[:, None]) & (positions < end[:, None])
        results.append(_sdpa(queries[None], keys, values, visible[None], scale)[0])
    return torch.cat(results)


class PagedCall(NamedTuple):
    """The operands of one `paged_attention`."""

    products: Products
    q: Tensor
    cache: SlotCache
    paging: Paging
    scale: float
    window: int | None
    sinks: Tensor | None
    page_size: int = PAGE_SIZE

    def run(self, bounds: StepBounds) -> Tensor:
        tokens, heads, _ = self.q.shape
        starts = self.paging.query_starts
        # Rows beyond the bounds only pad the step, and stay zero. The last row takes the padding of the tiles.
        out = self.q.new_zeros((tokens + 1, heads, self.cache.values.shape[2]))
        decoding = min(self.paging.decoding, bounds.sequences)
        if decoding:
            self._attend(cut_into_blocks(starts[: decoding + 1], decoding, 1), 0, bounds.keys, out)
        if prompts := bounds.sequences - decoding:
            rows = tokens - decoding
            size = min(power_of_two(blocks(rows, prompts)), _LARGEST_TILE)
            while size > 1 and self._scores(size, self._keys(size, bounds.keys)) > SCORES_AT_ONCE:
                size //= 2
            tiles = cut_into_blocks(starts[decoding : bounds.sequences + 1], rows, size)
            self._attend(tiles, decoding, bounds.keys, out)
        return out[:-1]

    def _keys(self, size: int, longest: int) -> int:
        """Returns how many keys a tile of `size` tokens gathers."""
        if self.window is not None and self.paging.ends is None:
            longest = min(longest, self.window + size - 1)
        return blocks(longest, PAGE_SIZE) * PAGE_SIZE

    def _uses_sdpa(self, size: int) -> bool:
        """SDPA has no sinks, and not every card has a kernel for heads as wide as a latent."""
        return size >= SDPA_FROM_TOKENS and self.sinks is None and not self.cache.latent

    def _scores(self, size: int, keys: int) -> int:
        """Returns the elements of a tile's scores. SDPA holds only a mask, which the cached heads share."""
        heads = self.q.shape[1]
        return size * keys * (heads // self.cache.keys.shape[1] if self._uses_sdpa(size) else heads)

    def _attend(self, tiles: Blocks, first_sequence: int, longest: int, out: Tensor) -> None:
        paging = self.paging
        size = tiles.rows.shape[1]
        num_keys = self._keys(size, longest)
        gathered = num_keys * self.cache.keys.shape[1] * self.cache.keys.shape[2]
        at_once = max(1, SCORES_AT_ONCE // max(self._scores(size, num_keys), gathered // 4))
        for sequences, tokens, live in zip(*(each.split(at_once) for each in tiles), strict=True):
            lengths = paging.lengths[tokens]
            ends = lengths if paging.ends is None else paging.ends[tokens]
            begins = torch.zeros_like(lengths) if self.window is None else (lengths - self.window).clamp(min=0)
            positions = begins.amin(1, keepdim=True) + torch.arange(num_keys, device=out.device)
            visible = (positions[:, None] >= begins[..., None]) & (positions[:, None] < ends[..., None])
            # What lies beyond a tile's keys may be NaN, which no mask removes, so the last key is read in its place.
            positions = torch.minimum(positions, ends.amax(1, keepdim=True) - 1)
            pages = paging.page_table[first_sequence + sequences[:, None], positions // self.page_size]
            slots = pages.long() * self.page_size + positions % self.page_size

            k = self._gather(self.cache.keys, slots)
            v = k[..., : out.shape[2]] if self.cache.latent else self._gather(self.cache.values, slots)
            if self._uses_sdpa(size):
                attended = _sdpa(self.q[tokens], k, v, visible, self.scale)
            else:
                attended = self._by_products(self.q[tokens], k, v, visible)
            out.index_copy_(0, tokens.where(live, len(out) - 1).flatten(), attended.flatten(0, 1))

    def _gather(self, stored: Tensor, slots: Tensor) -> Tensor:
        """Returns `[tiles, cached heads, keys, width]`."""
        _, heads, width = stored.shape
        rows = slots[:, None] * heads + torch.arange(heads, device=slots.device)[:, None]
        table = stored.view(-1, width)
        if stored.itemsize == 1:  # Not every device can index 8-bit floats.
            table = table.view(torch.uint8)
        return table.index_select(0, rows.flatten()).view(stored.dtype).view(*rows.shape, width).to(self.q.dtype)

    def _by_products(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        tiles, heads, keys, _ = k.shape
        size = q.shape[1]
        scores = self.products.batched(_folded(q, heads).flatten(0, 1), k.flatten(0, 1), torch.float32)
        scores = scores.view(tiles, heads, -1, size, keys).mul_(self.scale)
        scores.masked_fill_(~visible[:, None, None], -torch.inf)
        attended = scores.softmax(-1).to(v.dtype).flatten(2, 3) @ v
        if self.sinks is not None:  # The keys keep this share of a softmax that the sink has joined.
            share = (scores.logsumexp(-1) - self.sinks.view(heads, -1, 1)).sigmoid()
            attended.mul_(share.flatten(2)[..., None])
        return _unfolded(attended, size)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`q` is `[tiles, tokens, heads, width]`, `k` and `v` are as gathered, and `visible` is `[tiles, tokens, keys]`."""
    heads = k.shape[1]
    mask = visible.repeat(1, q.shape[2] // heads, 1)[:, None]
    with sdpa_kernel(_SDPA_BACKENDS):
        return _unfolded(F.scaled_dot_product_attention(_folded(q, heads), k, v, mask, scale=scale), q.shape[1])


def _folded(q: Tensor, cached_heads: int) -> Tensor:
    """The queries that share a cached head become its rows: `[tiles, cached heads, sharing * tokens, width]`."""
    return q.unflatten(2, (cached_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()


def _unfolded(attended: Tensor, tokens: int) -> Tensor:
    return attended.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2, 4).flatten(2, 3).contiguous()
