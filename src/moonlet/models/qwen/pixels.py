"""The sizes at which Qwen's models take images and video."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonlet.inputs.media.image import resized

Size = tuple[int, int]
Pixels = NDArray[np.uint8]

MAX_PIXELS = 12_845_056  # of an image by default, and of a frame at most


@dataclass(frozen=True)
class Sizing:
    unit: int  # pixels on a token's side
    min_pixels: float
    max_pixels: float

    def fitted(self, size: Size) -> Size:
        """Whole tokens on both sides, with the area in bounds and the shape kept as far as that allows."""
        unit, area = self.unit, size[0] * size[1]
        units = [round(side / unit) for side in size]
        if math.prod(units) * unit**2 > self.max_pixels:
            units = [math.floor(side / math.sqrt(area / self.max_pixels) / unit) for side in size]
        elif math.prod(units) * unit**2 < self.min_pixels:
            units = [math.ceil(side * math.sqrt(self.min_pixels / area) / unit) for side in size]
        # The vendor refuses an image so thin that one token's width takes it past the limit. We squeeze it.
        longest = max(1, int(self.max_pixels // unit**2)) if min(units) <= 1 else max(units)
        return unit * min(max(1, units[0]), longest), unit * min(max(1, units[1]), longest)

    def tokens(self, size: Size) -> int:
        return math.prod(self.fitted(size)) // self.unit**2

    def pixels(self, image: Image.Image) -> Pixels:
        return np.asarray(resized(image, self.fitted(image.size), Image.Resampling.BICUBIC))
