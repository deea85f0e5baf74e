"""Cuts an image into the square tiles that SmolVLM's tower takes."""

import math

from PIL import Image

from moonlet.inputs.media.image import resized

MAX_EDGE = 4096


def split(image: Image.Image, longest_edge: int, tile: int) -> tuple[list[list[Image.Image]], Image.Image]:
    """Rows of tiles, and the whole image shrunk to one more. An image that fits one tile has no rows.

    The image is resampled twice, and sizes pass through floats, because the model was trained on
    a processor that does so.
    """
    image = _resize(image, _fit(image.size, longest_edge))
    image = _resize(image, _cover(image.size, tile))
    if image.size == (tile, tile):
        return [], image
    rows = [
        [image.crop((x, y, x + tile, y + tile)) for x in range(0, image.width, tile)]
        for y in range(0, image.height, tile)
    ]
    return rows, _resize(image, (tile, tile))


def whole(image: Image.Image, longest_edge: int, tile: int) -> Image.Image:
    return _resize(_resize(image, _fit(image.size, longest_edge)), (tile, tile))


def _fit(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Scale up or down to this longest edge, with the other edge made even."""
    width, height = _with_longest(size, longest)
    if size[0] >= size[1]:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height


def _cover(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Stretch to whole tiles."""
    width, height = _with_longest(size, math.ceil(max(size) / tile) * tile)
    return max(1, math.ceil(width / tile)) * tile, max(1, math.ceil(height / tile)) * tile


def _with_longest(size: tuple[int, int], longest: int) -> tuple[int, int]:
    aspect = size[0] / size[1]
    return (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)


def _resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return resized(image, size, Image.Resampling.LANCZOS)
