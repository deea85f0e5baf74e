"""Rotary position angles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moonlet.errors import LoadError


def frequencies(width: int, theta: float) -> Tensor:
    """The angle per position of each of the `width / 2` pairs."""
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for `rope_theta` with `rope_scaling`, and for the newer `rope_parameters`."""
    given = {"rope_theta": config.get("rope_theta") or 10000.0}
    given |= (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    return given | {"rope_type": given.get("rope_type") or given.get("type") or "default"}


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [pairs]
    axes: Tensor | None = None  # [pairs]: which axis of a position turns each pair; the first if None

    @classmethod
    def from_config(cls, config: Mapping[str, Any], width: int) -> "Rotary":
        rope = rope_parameters(config)
        if rope["rope_type"] != "default":
            raise LoadError(
                f"This model scales its positions by {rope['rope_type']!r}, which moonlet does not support."
            )
        return cls(frequencies(width, rope["rope_theta"]))

    def turns(self, positions: Tensor) -> Tensor:
        """`[tokens, axes]` float positions to the cosines and sines that the rope op takes."""
        one_axis = self.axes is None or positions.shape[1] == 1
        angles = (positions[:, :1] if one_axis else positions[:, self.axes]) * self.frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1)
