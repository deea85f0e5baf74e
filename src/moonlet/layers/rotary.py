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
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] | None = None  # the share of a head that is rotated

    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    # These are Llama 3's.
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None

    # These are YaRN's.
    truncate: bool | None = None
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

    def required(self, key: str) -> float:
        """Returns the value of a key that this kind of scaling cannot do without."""
        value: float | None = getattr(self, key)
        if value is None:
            raise LoadError(f"config.json scales positions by {self.kind!r}, and lacks its {key}.")
        return value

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
    def from_config(cls, rope: RopeConfig, width: int, interleaved: bool = True) -> "Rotary":
        """`width` is that of a head, of which the config may have only a part rotated."""
        if rope.kind not in _SCALINGS:
            raise LoadError(f"This model scales its positions by {rope.kind!r}, which moonlet does not support.")
        width = int(width * (rope.partial_rotary_factor or 1))
        if width % 2 or not width:
            raise LoadError(f"config.json has {width} values of a head rotated, which do not make pairs.")
        rotary = _SCALINGS[rope.kind](rope, width)
        sections = rope.mrope_section
        if not sections:
            return rotary
        if not interleaved:
            if sum(sections[:3]) != width // 2:
                raise LoadError(f"mrope_section in config.json must add up to {width // 2}, half of a head's width.")
            return replace(rotary, axes=tuple(axis for axis in range(3) for _ in range(sections[axis])))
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


def _unscaled(rope: RopeConfig, width: int) -> Rotary:
    return Rotary(frequencies(width, rope.theta))


def _linear(rope: RopeConfig, width: int) -> Rotary:
    return Rotary(frequencies(width, rope.theta) / rope.required("factor"))


def _llama3(rope: RopeConfig, width: int) -> Rotary:
    """Pairs that turn seldom in the original context are stretched, those that turn often are kept."""
    base = frequencies(width, rope.theta)
    turns = base * rope.required("original_max_position_embeddings") / math.tau
    low = rope.required("low_freq_factor")
    high = rope.required("high_freq_factor")
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return Rotary(base * kept + base / rope.required("factor") * (1 - kept))


def _yarn(rope: RopeConfig, width: int) -> Rotary:
    """Slow pairs are stretched by the factor, fast ones are kept, and a ramp joins them. It applies at every length."""
    theta = rope.theta
    factor, original_length = rope.yarn_stretch()

    def pair_that_turns(times: float) -> float:
        return width * math.log(original_length / (math.tau * times)) / (2 * math.log(theta))

    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    low = max(pair_that_turns(rope.beta_fast or 32), 0)
    high = min(pair_that_turns(rope.beta_slow or 1), width - 1)
    if rope.truncate is not False:
        low = math.floor(low)
        high = math.ceil(high)
    stretched = ((torch.arange(width // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
    base = frequencies(width, theta)
    everywhere = gain(rope.mscale_all_dim or 0)
    return Rotary(
        base * (1 - stretched) + base / factor * stretched,
        amplitude=rope.attention_factor or gain(rope.mscale or 1) / everywhere,
        score_gain=everywhere**2,
    )


_SCALINGS = {"default": _unscaled, "mrope": _unscaled, "linear": _linear, "llama3": _llama3, "yarn": _yarn}
