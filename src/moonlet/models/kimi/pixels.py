"""Brings images to MoonViT's sizes: shrunk to a number of patches, never enlarged, then padded."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonlet.inputs.media.image import resized

Size = tuple[int, int]


@dataclass(frozen=True)
class Sizing:
    patch: int
    merge: int
    max_patches: int
    max_side: int  # in patches

    def shrunk(self, size: Size) -> Size:
        width, height = size
        patches, side = max(1, width // self.patch) * max(1, height // self.patch), self.max_side * self.patch
        scale = min(1.0, math.sqrt(self.max_patches / patches), side / width, side / height)
        return min(side, max(1, int(width * scale))), min(side, max(1, int(height * scale)))

    def tokens(self, size: Size) -> int:
        return math.prod(math.ceil(side / (self.patch * self.merge)) for side in self.shrunk(size))

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """Black padding on the right and at the bottom, which the tower sees like any other pixels."""
        pixels = np.asarray(resized(image, self.shrunk(image.size), Image.Resampling.BICUBIC))
        unit = self.patch * self.merge
        return np.pad(pixels, [(0, -pixels.shape[0] % unit), (0, -pixels.shape[1] % unit), (0, 0)])
