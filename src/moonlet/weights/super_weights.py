"""Rounds to int4 so that the inputs of super weights get little of the error.

A few of an MLP's neurons write to one output almost alone, and are thousands of times as active as the others (Yu et
al., "The Super Weight in Large Language Models"). A small error in any weight of such an input is a large one in the
result. The weights themselves show which inputs these are, so no text is needed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE, WeightFormat
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix, hadamard_matrix, pack_codes

# An input's peak is its largest weight, divided by the root mean square of all its weights.
_USUAL_PEAK = 4
_SUPER_PEAK = 12


def round_plainly(ops: Ops, weights: Tensor, format: WeightFormat, may_have_super_weights: bool) -> Matrix:
    """Rounds without calibration. Only a matrix that may take an MLP's neurons as its inputs can have super weights."""
    rounded = ops.quantize(weights, format)
    if format.hadamard and format.bits == 4 and may_have_super_weights:
        return protect_super_weights(rounded, weights)
    return rounded


def protect_super_weights(rounded: Matrix, weights: Tensor) -> Matrix:
    """`rounded` is int4 after the Hadamard transform, where each code has a part in every input of its group.

    So each code's error can be made up for by those after it, as in GPTQ, and leave little on the inputs that count.
    """
    squares = weights.float().square()
    peaks = (squares.amax(0) / squares.mean(0)).sqrt().nan_to_num().view(-1, GROUP_SIZE)
    groups = (peaks.amax(1) > _SUPER_PEAK).nonzero()[:, 0]
    if not len(groups):
        return rounded
    assert rounded.scales is not None
    scales = rounded.scales.float() * (1 if rounded.super_scales is None else rounded.super_scales)
    transform = hadamard_matrix(weights.device)
    importance = (peaks[groups] / _USUAL_PEAK).clamp(min=1) ** 3  # a guess at the mean square of each input
    inverse = transform / importance[:, None] @ transform  # the inverse of the error's Hessian, up to a factor
    feedback = torch.linalg.cholesky(inverse, upper=True)
    feedback /= feedback.diagonal(dim1=1, dim2=2)[..., None].clone()

    # The levels are [groups, inputs, outputs], in steps of the scale.
    wanted = transform / GROUP_SIZE @ weights.unflatten(1, (-1, GROUP_SIZE))[:, groups].permute(1, 2, 0).float()
    levels = (wanted / scales[:, groups].T[:, None]).nan_to_num(0, 0, 0)
    for index in range(GROUP_SIZE):
        error = levels[:, index] - levels[:, index].round().clamp(-8, 7)
        levels[:, index:] -= feedback[:, index, index:, None] * error[:, None]

    codes = (levels.round() + 8).to(torch.uint8).permute(2, 0, 1)
    values = rounded.values.clone()
    values.unflatten(1, (-1, GROUP_SIZE // 2))[:, groups] = pack_codes(codes, 4)
    return replace(rounded, values=values)
