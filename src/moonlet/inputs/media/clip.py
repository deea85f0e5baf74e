"""What a model is told of a video, which frames it asks for, and what it gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moonlet.inputs.media.resize import Pixels, Resize, Size


@dataclass(frozen=True)
class Clip:
    """A video as if it had a steady rate. One that has not repeats its frames for as long as they are shown."""

    frames: int
    rate: float  # frames per second
    size: Size  # as it is shown

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


@dataclass(frozen=True)
class Sampling:
    indices: Sequence[int]  # ascending
    resizes: Sequence[Resize] = ()


@dataclass(frozen=True)
class Video:
    clip: Clip
    indices: Sequence[int]  # of the sampled frames in the clip
    frames: list[Pixels]


SamplingPlan = Callable[[Clip], Sampling]
