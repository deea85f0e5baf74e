"""The floor's low-rank updates.

torch cannot follow a table's addresses, and the host does not know each row's slot. So every adapter in the table is
applied to all rows, and each row keeps the update of its own.
"""

import torch
from torch import Tensor

from moonlet.kernels.gpu.floor.products import TILE_ELEMENTS, Products
from moonlet.kernels.low_rank import LowRankTable, Segment


def low_rank_updates(
    products: Products, x: Tensor, table: LowRankTable, slots: Tensor, matrices: Tensor, first: int, by_choice: bool
) -> Tensor:
    """Returns float32 `[tokens, heads, outputs]`. `matrices` says which matrix each head of each token meets."""
    updates = torch.zeros((*matrices.shape, table.outputs), device=x.device)
    held = matrices.clamp(0, table.count - 1).long()
    is_held = matrices == held
    if x.is_floating_point():
        x = (x if x.ndim == 3 else x[:, None]).to(table.dtype).expand(*matrices.shape, -1)
    for slot, segments in table.segments.items():
        applies = (is_held & (slots[:, None] == slot))[:, :, None]
        for segment in segments:
            if not x.is_floating_point():
                update = _looked_up(products, segment, x - first, table.inputs)
            elif by_choice:
                update = _of_choices(products, segment, x, held)
            else:
                update = _of_heads(products, segment, x, held[0])
            own = updates[:, :, segment.start : segment.stop]
            own.copy_(update.where(applies, own))
    return updates


def _looked_up(products: Products, segment: Segment, columns: Tensor, inputs: int) -> Tensor:
    a, b = segment.unpacked(segment.values, inputs)
    nearest = columns.clamp(0, inputs - 1).long()
    shrunk = a.mT[:, nearest] * (columns == nearest)[:, None] * segment.scales[:, None]
    return products.batched(shrunk.to(b.dtype), b, torch.float32).transpose(0, 1)


def _of_heads(products: Products, segment: Segment, rows: Tensor, matrices: Tensor) -> Tensor:
    return _multiplied(products, segment, rows.transpose(0, 1), matrices).transpose(0, 1)


def _of_choices(products: Products, segment: Segment, rows: Tensor, matrices: Tensor) -> Tensor:
    """Each choice gets a copy of its expert's factors, so only so many are taken at a time."""
    at_once = max(1, TILE_ELEMENTS // segment.values.shape[1])
    pieces = zip(rows.flatten(0, 1)[:, None].split(at_once), matrices.flatten().split(at_once), strict=True)
    return torch.cat([_multiplied(products, segment, *piece) for piece in pieces]).view(*matrices.shape, -1)


def _multiplied(products: Products, segment: Segment, x: Tensor, matrices: Tensor) -> Tensor:
    """Returns `[matrices, rows, outputs]` for `[matrices, rows, inputs]`."""
    a, b = segment.unpacked(segment.values[matrices], x.shape[2])
    shrunk = products.batched(x, a, torch.float32) * segment.scales[matrices][:, None]
    return products.batched(shrunk.to(b.dtype), b, torch.float32)
