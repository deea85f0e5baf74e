"""An indexer's selection in torch's own kernels. As in the floor's attention, no length is read on the host."""

import torch
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.floor.bounds import StepBounds
from moonlet.kernels.gpu.floor.ragged import cut_into_blocks
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import PAGE_SIZE, Paging

ELEMENTS_AT_ONCE = 2**25  # of the products, or of the gathered keys
_LARGEST_TILE = 64


def select_groups(q: Tensor, cache: IndexCache, paging: Paging, count: int, bounds: StepBounds) -> Selection:
    tokens, heads, width = q.shape
    size = cache.group_size
    in_page = PAGE_SIZE // size
    whole = paging.lengths // size
    tails = paging.lengths % size
    num_pages = blocks(bounds.keys, PAGE_SIZE)

    # Rows beyond the bounds only pad the step, and see their own group. The last row takes the padding of the tiles.
    groups = paging.lengths.new_empty((tokens + 1, count + 1))
    groups[:-1] = paging.slots[:, None] // size
    tile_size = min(power_of_two(blocks(tokens, bounds.sequences)), _LARGEST_TILE)
    tiles = cut_into_blocks(paging.query_starts[: bounds.sequences + 1], tokens, tile_size)
    at_once = max(1, ELEMENTS_AT_ONCE // (num_pages * in_page * max(tile_size * heads, width)))
    for sequences, rows, live in zip(*(each.split(at_once) for each in tiles), strict=True):
        pages = paging.page_table[sequences, :num_pages]
        chosen = torch.arange(count, device=q.device).expand(*rows.shape, -1)
        if num_pages * in_page > count:
            chosen = _best(q[rows], cache.keys[pages].flatten(1, 2), whole[rows], count)
        # Where there is no choice, these are the first groups in order, and so they have the unfinished one too.
        chosen = torch.cat((chosen, torch.where(tails[rows] > 0, whole[rows], chosen[..., -1])[..., None]), dim=2)
        chosen = torch.minimum(chosen, (paging.lengths[rows, None] - 1) // size)
        numbers = pages.gather(1, chosen.flatten(1) // in_page).view(chosen.shape) * in_page + chosen % in_page
        groups.index_copy_(0, rows.where(live, tokens).flatten(), numbers.flatten(0, 1).int())
    return Selection(groups[:-1], whole.clamp(max=count) * size + tails)


def _best(q: Tensor, keys: Tensor, whole: Tensor, count: int) -> Tensor:
    """Returns `[tiles, tokens, count]` groups in rising order. `keys` are `[tiles, groups, width]`."""
    products = q.float().flatten(1, 2) @ keys.float().mT
    scores = products.where(products > 0, 0).unflatten(1, q.shape[1:3]).sum(2)
    candidates = torch.arange(keys.shape[1], device=q.device)
    # The bits of floats that are not negative are in the floats' order. Of equal scores, the earlier ranks higher.
    bits = scores.view(torch.int32).where(candidates < whole[..., None], -1)
    ranks = bits.long() * len(candidates) - candidates
    return ranks.topk(count, sorted=False).indices.sort().values
