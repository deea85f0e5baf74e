"""Rounding one group of inputs with error feedback, in plain torch. `calibration/rounding.py` does whole matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE


class RoundingGroup(NamedTuple):
    """The weights of 32 inputs, and what an error in them costs. All tensors are contiguous float32."""

    targets: Tensor  # [32, outputs]
    feedback: Tensor  # [32, 32]. Input i makes up for `feedback[i, j]` of the error of each later input j.
    costs: Tensor  # [32]. They weigh the squared error that is left at each input after that.
    super_scales: Tensor  # [outputs]. A group's step is this times an int8.


def round_group(group: RoundingGroup, bits: int, peak_levels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the `[32, outputs]` levels and the `[outputs]` scales, as whole numbers in float32.

    The inputs are rounded from the last to the first. Feedback moves the values, so a scale cannot be judged in
    advance. Instead the whole group is rounded once for each of the `peak_levels`, with the scale that maps its largest
    weight to that level, and each output keeps the result that costs least.
    """
    targets = group.targets
    limit = 2 ** (bits - 1)
    peaks = targets.gather(0, targets.abs().argmax(0, keepdim=True))
    scales = (peaks / peak_levels[:, None] / group.super_scales).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    steps = scales * group.super_scales  # [candidates, outputs]

    levels = steps.new_zeros((GROUP_SIZE, *steps.shape))
    errors = torch.zeros_like(levels)
    losses = torch.zeros_like(steps)
    for index in reversed(range(GROUP_SIZE)):
        value = targets[index] + torch.tensordot(group.feedback[index, index + 1 :], errors[index + 1 :], dims=1)
        levels[index] = (value / steps).nan_to_num(0, 0, 0).round().clamp(-limit, limit - 1)
        rounded = levels[index] * steps
        errors[index] = targets[index] - rounded
        losses += group.costs[index] * (value - rounded).square()

    best = losses.argmin(0)
    outputs = torch.arange(len(best), device=best.device)
    return levels[:, best, outputs], scales[best, outputs]
