"""Rotary position angles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Ops


def frequencies(width: int, theta: float) -> Tensor:
    """The angle per position of each of the `width / 2` pairs."""
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def cos_sin_of(angles: Tensor) -> Tensor:
    """`[tokens, pairs]` angles as the rope op takes them."""
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for `rope_theta` with `rope_scaling`, and for the newer `rope_parameters`."""
    given = {"rope_theta": config.get("rope_theta") or 10000.0}
    given |= (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    return given | {"rope_type": given.get("rope_type") or given.get("type") or "default"}


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [pairs]
    axes: tuple[int, ...] = ()  # which axis of a position turns each pair; by default the first
    amplitude: float = 1.0  # of the cosines and sines
    score_gain: float = 1.0  # what latent attention multiplies its whole score by

    @classmethod
    def from_config(cls, config: Mapping[str, Any], width: int) -> "Rotary":
        rope = rope_parameters(config)
        if rope["rope_type"] not in ("default", "yarn"):
            raise LoadError(
                f"This model scales its positions by {rope['rope_type']!r}, which moonlet does not support."
            )
        rotary = _yarn(rope, width) if rope["rope_type"] == "yarn" else cls(frequencies(width, rope["rope_theta"]))
        if not (sections := rope.get("mrope_section")):
            return rotary
        # Pairs take time, row and column in turn. Once an axis has had its share, time takes its place.
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(width // 2)]
        return replace(rotary, axes=tuple(axes))

    @cached_property
    def axis_count(self) -> int:
        return 3 if self.axes else 1

    def on(self, ops: Ops) -> Callable[[Tensor], Tensor]:
        """The function from `[tokens, axes]` float positions to the cosines and sines that the rope op takes."""
        frequencies = self.frequencies.to(ops.device)
        axes = torch.tensor(self.axes or [0] * len(frequencies), dtype=torch.int32).to(ops.device)
        return lambda positions: ops.cos_sin(positions, frequencies, axes, self.amplitude)


def _yarn(rope: Mapping[str, Any], width: int) -> Rotary:
    """Slow pairs are stretched by the factor, fast ones are kept, and a ramp joins them. It applies at every length."""
    theta, factor = rope["rope_theta"], rope["factor"]

    def pair_that_turns(times: float) -> float:
        return width * math.log(rope["original_max_position_embeddings"] / (math.tau * times)) / (2 * math.log(theta))

    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    low = max(math.floor(pair_that_turns(rope.get("beta_fast") or 32)), 0)
    high = min(math.ceil(pair_that_turns(rope.get("beta_slow") or 1)), width - 1)
    stretched = ((torch.arange(width // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
    base, everywhere = frequencies(width, theta), gain(rope.get("mscale_all_dim") or 0)
    return Rotary(
        base * (1 - stretched) + base / factor * stretched,
        amplitude=rope.get("attention_factor") or gain(rope.get("mscale") or 1) / everywhere,
        score_gain=everywhere**2,
    )
