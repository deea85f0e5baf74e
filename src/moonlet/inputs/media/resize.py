"""How a model wants a picture resized. It is data, so that a worker process can apply it to what it has decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]  # width and height
Pixels = NDArray[np.uint8]  # [height, width, 3]


@dataclass(frozen=True)
class Resize:
    size: Size
    resample: Image.Resampling = Image.Resampling.BICUBIC


def resized_pixels(image: Image.Image, resizes: Sequence[Resize]) -> Pixels:
    """Applies the resizes in order. Some models were trained on pictures that were resampled twice."""
    for resize in resizes:
        if image.size != resize.size:
            image = image.resize(resize.size, resize.resample)
    return np.asarray(image)
