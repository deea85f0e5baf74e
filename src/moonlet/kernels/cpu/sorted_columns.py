"""Sorts the columns of a `desc_act` matrix by their groups, which lets integer tiles multiply it.

The kernels then put the activations into the same order, so nothing outside them needs to know.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix, pack_codes, unpack_codes

_MOST_INPUTS = 2**16  # an order is stored as uint16


def sorting_order(matrix: Matrix) -> Tensor | None:
    """Returns the input for each sorted column, or None if no order makes whole groups for all outputs.

    Matrices that were joined have one `g_idx` if they were calibrated on the same inputs, which is usual. A rank's
    share of the inputs has only a part of each group.
    """
    g_idx = matrix.g_idx
    size = matrix.format.group_size
    if g_idx is None or not size or size < 16 or size.bit_count() > 1 or matrix.inputs > _MOST_INPUTS:
        return None
    if matrix.format.scatter and matrix.format.scatter.groups * size != matrix.inputs:
        return None  # A share keeps the scales of all groups, and the integer tiles have no room for the others'.
    groups, order = g_idx[0].sort(stable=True)
    has_whole_groups = torch.equal(groups.long(), torch.arange(matrix.inputs) // size)
    return order if has_whole_groups and (g_idx == g_idx[0]).all() else None


def sort_columns(matrix: Matrix, order: Tensor) -> Matrix:
    """The scales stay where they are, since they are stored by group."""
    format = matrix.format
    assert matrix.g_idx is not None
    values = _select_codes(matrix.values, format.low_bits, order)
    high = None if matrix.high is None else _select_codes(matrix.high, format.high_bits, order)
    return replace(matrix, values=values, high=high, g_idx=matrix.g_idx[:, order])


def unsort_columns(format: WeightFormat, tensors: dict[str, Tensor], order: Tensor) -> Matrix:
    """Undoes `sort_columns`, for tensors whose `g_idx` has only the right shape."""
    assert format.group_size
    groups = torch.arange(len(order), device=order.device) // format.group_size
    g_idx = groups.short().expand_as(tensors["g_idx"])
    return sort_columns(Matrix(format, **tensors | {"g_idx": g_idx}), order.argsort())


def _select_codes(packed: Tensor, bits: int, order: Tensor) -> Tensor:
    codes = unpack_codes(packed.view(torch.uint8), bits)
    return pack_codes(codes.gather(1, order.expand_as(codes)), bits).view(packed.dtype)
