"""Brings images to MoonViT's sizes. They are shrunk to a number of patches, never enlarged, and then padded."""

import math
from dataclasses import dataclass

import numpy as np

from moonlet.inputs.media.resize import Chessboard, Pixels, Resize, Size


@dataclass(frozen=True)
class KimiSizing:
    patch: int  # pixels on a patch's side
    merge: int  # patches on a token's side
    max_patches: int
    max_side: int  # in patches
    background: Chessboard | None = None
    fills_after_resize: bool = True

    def shrunk(self, size: Size) -> Size:
        width, height = size
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        longest = self.max_side * self.patch
        scale = min(1.0, math.sqrt(self.max_patches / patches), longest / width, longest / height)
        return min(longest, max(1, int(width * scale))), min(longest, max(1, int(height * scale)))

    def tokens(self, size: Size) -> int:
        return math.prod(math.ceil(side / (self.patch * self.merge)) for side in self.shrunk(size))

    def resizes(self, size: Size) -> list[Resize]:
        if self.background and not self.fills_after_resize:
            return [Resize(size, background=self.background), Resize(self.shrunk(size))]
        return [Resize(self.shrunk(size), background=self.background)]

    def padded(self, pixels: Pixels) -> Pixels:
        """Adds black on the right and at the bottom, up to whole tokens. The encoder sees it like any other pixels."""
        unit = self.patch * self.merge
        height, width, _ = pixels.shape
        return np.pad(pixels, [(0, -height % unit), (0, -width % unit), (0, 0)])
