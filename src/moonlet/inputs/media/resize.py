"""How a model wants a picture resized. It is data, so that a worker process can apply it to what it has decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

Size = tuple[int, int]  # width and height
Pixels = NDArray[np.uint8]  # [height, width, 3]


ALPHA = "moonlet alpha"  # Under this key, the `info` of an image that was put on white has its alpha channel.


@dataclass(frozen=True)
class Chessboard:
    """A background of grey squares. The first level is that of the square at the top left."""

    square: int  # pixels on a side
    first_level: int
    second_level: int

    def behind(self, on_white: Image.Image, alpha: Image.Image) -> Image.Image:
        """Exchanges the white that shows through a picture for this background."""
        width, height = on_white.size
        is_second = (np.arange(height) // self.square % 2 == 1)[:, None] ^ (np.arange(width) // self.square % 2 == 1)
        darkness = np.where(is_second, np.uint8(255 - self.second_level), np.uint8(255 - self.first_level))
        shown = ImageChops.multiply(Image.fromarray(darkness), ImageChops.invert(alpha))
        return ImageChops.subtract(on_white, shown.convert("RGB"))


@dataclass(frozen=True)
class Resize:
    size: Size
    resample: Image.Resampling = Image.Resampling.BICUBIC
    background: Chessboard | None = None  # It then takes the place of the white behind transparent pixels.


def resized_pixels(image: Image.Image, resizes: Sequence[Resize]) -> Pixels:
    """Applies the resizes in order. Some models were trained on pictures that were resampled twice."""
    alpha = image.info.get(ALPHA)
    for resize in resizes:
        if image.size != resize.size:
            image = image.resize(resize.size, resize.resample)
        if resize.background and isinstance(alpha, Image.Image):
            image = resize.background.behind(image, alpha.resize(resize.size, resize.resample))
    return np.asarray(image)
