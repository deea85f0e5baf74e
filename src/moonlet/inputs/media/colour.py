"""Brings colours to sRGB: by LittleCMS where a file has an ICC profile, and by FFmpeg where it names a standard."""

import io
from fractions import Fraction
from functools import cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# The code points of ITU-T H.273, which videos, HEIC and AVIF share.
_BT709 = 1
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3, Display P3
_SRGB = 13
_HDR_TRANSFERS = (16, 18)  # PQ, HLG
_GRID = 52  # points on each axis of a table: every fifth level


def from_profile(image: Image.Image, profile: bytes, mode: str) -> Image.Image:
    """`mode` is the one that the profile describes. Like a viewer, this ignores a profile that is damaged or unfit."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return image
    # Most profiles are some maker's sRGB, and those pictures stay the same to the bit.
    probe = Image.fromarray(_grid(6)).convert(mode)
    if np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max() <= 2:
        return image
    return transform.apply(image if image.mode == mode else image.convert(mode))


def from_gamma(image: Image.Image, gamma: float) -> Image.Image:
    """Applies a PNG's own exponent. Nearly all state 1 / 2.2, by which they mean sRGB."""
    power = 1 / (2.2 * gamma)
    return image if abs(power - 1) < 0.05 else image.point(lambda level: round(255 * (level / 255) ** power))


def from_signal(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Maps HDR and wide gamuts. Players show the other standards as they are, since those are all close to sRGB."""
    if primaries not in _WIDE_PRIMARIES:
        primaries = _BT709
    if transfer not in _HDR_TRANSFERS:
        transfer = _SRGB
    if primaries == _BT709 and transfer == _SRGB:
        return image
    return image.filter(_table(primaries, transfer))


@cache
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """FFmpeg takes seconds to set up a mapping, so it maps a grid of colours once, and Pillow interpolates."""
    import av

    grid = av.VideoFrame.from_ndarray(_grid(_GRID), "rgb24")
    grid.color_primaries = primaries
    grid.color_trc = transfer

    def mapped(intent: str) -> np.ndarray:
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(width=grid.width, height=grid.height, format=grid.format, time_base=Fraction(1)),
            graph.add("scale", out_primaries="bt709", out_transfer="iec61966-2-1", intent=intent),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()
        graph.vpush(grid)
        return graph.vpull().to_ndarray()

    intents = ["relative_colorimetric"]
    if transfer in _HDR_TRANSFERS:
        # The first intent clips all that is brighter than paper, and this one leaves paper grey. We take the mean.
        intents.append("perceptual")
    colours = np.mean([mapped(intent) for intent in intents], axis=0, dtype=np.float32) / 255
    return ImageFilter.Color3DLUT(_GRID, colours.reshape(-1))


def _grid(points: int) -> np.ndarray:
    """Returns evenly spaced colours, `[points, points², 3]`, in which red changes fastest and blue slowest."""
    steps = np.indices((points,) * 3)[::-1].reshape(3, points, -1).transpose(1, 2, 0)
    return np.ascontiguousarray(steps * 255 // (points - 1), np.uint8)
