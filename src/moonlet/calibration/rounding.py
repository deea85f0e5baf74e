"""Rounds a matrix so that its products with the calibration's inputs change least.

This is GPTQ (Frantar et al.) in the form that QuIP calls LDLQ (Chee et al.), which inverts no matrix. Let the inputs'
Hessian be L L^T, with L lower triangular, and let e be a row's error. The mean squared error of its output is then
|e L|^2. Element j of e L depends only on the errors from j on. So the inputs are rounded from the last to the first,
and each is aimed at the value that would make its element zero.
"""

import torch
from torch import Tensor

from moonlet.kernels.feedback import RoundingGroup
from moonlet.kernels.formats import GROUP_SIZE, WeightFormat
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix, hadamard_matrix

# The levels that a group's largest weight is tried at, by the bits of a code. They are negative because the range
# reaches one further on that side. More of them gain nothing that can be measured.
_PEAK_LEVELS = {4: torch.linspace(-8.7, -6.9, 16), 5: torch.linspace(-16.8, -13.8, 16)}
_HEADROOM = 1.1  # Feedback can raise a row's peak, which its super scale must still reach.


def round_with_feedback(ops: Ops, weights: Tensor, hessian: Tensor, format: WeightFormat) -> Matrix:
    """`weights` are `[outputs, inputs]`, and the `hessian` of their inputs is positive definite."""
    assert format.hadamard and format.dtype == torch.int8
    outputs, inputs = weights.shape
    peak_levels = _PEAK_LEVELS[format.bits]

    # The groups with the largest inputs are rounded first, so that the most others can make up for their errors.
    order = hessian.diagonal().view(-1, GROUP_SIZE).sum(1).argsort(stable=True)
    columns = _transformed(weights.float().T, order) / GROUP_SIZE  # [inputs, outputs]
    between_groups, within_groups, costs = _feedback(_transformed(_transformed(hessian, order).T, order))
    largest_steps = columns.abs().amax(0) * _HEADROOM / peak_levels.abs().min()
    super_scales = (largest_steps / 127).to(format.super_dtype).float()

    errors = torch.empty_like(columns)
    levels = torch.empty((len(order), GROUP_SIZE, outputs), dtype=torch.int8)
    scales = torch.empty((len(order), outputs))
    for place, number in reversed(list(enumerate(order.tolist()))):
        own = slice(place * GROUP_SIZE, (place + 1) * GROUP_SIZE)
        done = slice(own.stop, inputs)
        targets = torch.addmm(columns[own], between_groups[place, :, done], errors[done])
        group = RoundingGroup(targets, within_groups[place], costs[place], super_scales)
        own_levels, scales[number] = ops.round_group(group, format.bits, peak_levels)
        torch.addcmul(columns[own], own_levels, scales[number] * super_scales, value=-1, out=errors[own])
        levels[number] = own_levels
    codes = levels.flatten(0, 1).T.contiguous()
    return Matrix.from_codes(format, codes, scales.T.contiguous(), super_scales=super_scales[:, None])


def _transformed(rows: Tensor, order: Tensor) -> Tensor:
    """Puts the groups of rows in this order, and takes each through the Hadamard transform."""
    return (hadamard_matrix(rows.device) @ rows.unflatten(0, (-1, GROUP_SIZE))[order]).flatten(0, 1)


def _feedback(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns three tensors with an element for each group.

    The first, `[32, inputs]`, takes the errors of later groups to the shift of this one's weights that best makes up
    for them. The others are the `feedback` and the `costs` of its `RoundingGroup`.
    """
    count = len(hessian) // GROUP_SIZE
    rows = _cholesky(hessian).T.unflatten(0, (count, GROUP_SIZE))
    blocks = rows.unflatten(2, (count, GROUP_SIZE)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    diagonals = blocks.diagonal(dim1=1, dim2=2)
    between_groups = torch.linalg.solve_triangular(blocks, rows, upper=True)
    return between_groups, (blocks / diagonals[..., None]).contiguous(), diagonals.square().contiguous()


def _cholesky(hessian: Tensor) -> Tensor:
    """A few huge inputs can push the others below float32's precision. More damping then lifts them."""
    damping = 1e-6 * hessian.diagonal().max()
    while True:
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
        hessian.diagonal().add_(damping)
        damping = 10 * damping
