"""The sizes at which Qwen's models take images and video."""

import math
from dataclasses import dataclass

from moonlet.inputs.media.resize import Resize, Size

MAX_PIXELS = 12_845_056  # of an image by default, and of a frame at most


@dataclass(frozen=True)
class QwenSizing:
    unit: int  # pixels on a token's side
    min_pixels: float
    max_pixels: float

    def fitted(self, size: Size) -> Size:
        """Returns a size of whole tokens whose area is in bounds, with the shape kept as far as that allows."""
        unit = self.unit
        area = size[0] * size[1]
        sides = [round(side / unit) for side in size]  # in tokens
        if math.prod(sides) * unit**2 > self.max_pixels:
            sides = [math.floor(side / math.sqrt(area / self.max_pixels) / unit) for side in size]
        elif math.prod(sides) * unit**2 < self.min_pixels:
            sides = [math.ceil(side * math.sqrt(self.min_pixels / area) / unit) for side in size]
        if min(sides) <= 1:
            # Qwen's processor refuses an image so thin that one token's width takes it past the limit. We squeeze it.
            longest = max(1, int(self.max_pixels // unit**2))
            sides = [min(max(1, side), longest) for side in sides]
        return unit * sides[0], unit * sides[1]

    def tokens(self, size: Size) -> int:
        return math.prod(self.fitted(size)) // self.unit**2

    def resizes(self, size: Size) -> list[Resize]:
        return [Resize(self.fitted(size))]
