"""Rotary position angles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Ops
from moonlet.weights.config_schema import JsonConfig, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


def frequencies(width: int, theta: float) -> Tensor:
    """The angle per position of each of the `width / 2` pairs."""
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def cos_sin_of(angles: Tensor) -> Tensor:
    """`[tokens, pairs]` angles as the rope op takes them."""
    return torch.cat((angles.cos(), angles.sin()), dim=1)


class RopeConfig(JsonConfig):
    """The keys of `rope_parameters` in config.json, or of the older `rope_scaling`."""

    rope_theta: PositiveFloat | None = None
    rope_type: str | None = None
    type: str | None = None  # the older spelling of rope_type
    mrope_section: Annotated[list[NonNegativeInt], Meta(min_length=3, max_length=4)] | None = None

    # These are YaRN's.
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def theta(self) -> float:
        return self.rope_theta or 10000.0

    def yarn_stretch(self) -> tuple[float, int]:
        """Returns YaRN's factor, and the context length that it multiplies."""
        if not (self.factor and self.original_max_position_embeddings):
            key = "original_max_position_embeddings" if self.factor else "factor"
            raise LoadError(f"config.json asks for YaRN, and lacks its {key}.")
        return self.factor, self.original_max_position_embeddings


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [pairs]
    axes: tuple[int, ...] = ()  # which axis of a position turns each pair; by default the first
    amplitude: float = 1.0  # of the cosines and sines
    score_gain: float = 1.0  # what latent attention multiplies its whole score by

    @classmethod
    def from_config(cls, rope: RopeConfig, width: int) -> "Rotary":
        if rope.kind not in ("default", "yarn"):
            raise LoadError(f"This model scales its positions by {rope.kind!r}, which moonlet does not support.")
        rotary = _yarn(rope, width) if rope.kind == "yarn" else cls(frequencies(width, rope.theta))
        sections = rope.mrope_section
        if not sections:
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


def _yarn(rope: RopeConfig, width: int) -> Rotary:
    """Slow pairs are stretched by the factor, fast ones are kept, and a ramp joins them. It applies at every length."""
    theta = rope.theta
    factor, original_length = rope.yarn_stretch()

    def pair_that_turns(times: float) -> float:
        return width * math.log(original_length / (math.tau * times)) / (2 * math.log(theta))

    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    low = max(math.floor(pair_that_turns(rope.beta_fast or 32)), 0)
    high = min(math.ceil(pair_that_turns(rope.beta_slow or 1)), width - 1)
    stretched = ((torch.arange(width // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
    base, everywhere = frequencies(width, theta), gain(rope.mscale_all_dim or 0)
    return Rotary(
        base * (1 - stretched) + base / factor * stretched,
        amplitude=rope.attention_factor or gain(rope.mscale or 1) / everywhere,
        score_gain=everywhere**2,
    )
