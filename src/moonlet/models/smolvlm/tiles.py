"""Cuts an image into the square tiles that SmolVLM's vision encoder takes.

An image is resampled twice, and its sizes pass through floats, because the model was trained with a processor that
does so.
"""

import math

from PIL import Image

from moonlet.inputs.media.resize import Pixels, Resize, Size, resized_pixels

MAX_EDGE = 4096


def resizes_to_tiles(size: Size, longest_edge: int, tile: int) -> list[Resize]:
    """The result is a whole number of tiles wide and high."""
    fitted = _fit(size, longest_edge)
    return [_lanczos(fitted), _lanczos(_cover(fitted, tile))]


def resizes_to_one_tile(size: Size, longest_edge: int, tile: int) -> list[Resize]:
    return [_lanczos(_fit(size, longest_edge)), _lanczos((tile, tile))]


def split(pixels: Pixels, tile: int) -> tuple[list[list[Pixels]], Pixels]:
    """Returns rows of tiles, and the whole image shrunk to one more. An image of one tile has no rows."""
    height, width, _ = pixels.shape
    if height == width == tile:
        return [], pixels
    rows = [
        [pixels[top : top + tile, left : left + tile].copy() for left in range(0, width, tile)]
        for top in range(0, height, tile)
    ]
    return rows, resized_pixels(Image.fromarray(pixels), [_lanczos((tile, tile))])


def _fit(size: Size, longest: int) -> Size:
    """Scales up or down to this longest edge, and makes the other edge even."""
    width, height = _with_longest(size, longest)
    if size[0] >= size[1]:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height


def _cover(size: Size, tile: int) -> Size:
    """Stretches to whole tiles."""
    width, height = _with_longest(size, math.ceil(max(size) / tile) * tile)
    return max(1, math.ceil(width / tile)) * tile, max(1, math.ceil(height / tile)) * tile


def _with_longest(size: Size, longest: int) -> Size:
    aspect = size[0] / size[1]
    return (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)


def _lanczos(size: Size) -> Resize:
    return Resize(size, Image.Resampling.LANCZOS)
