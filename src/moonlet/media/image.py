"""Decodes an image to what a viewer would show: upright, in RGB, on white."""

import contextlib
import io
import math
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from moonlet.errors import RequestError

# Not everything that Pillow reads: some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # we have a limit of our own


def check_pixels(width: int, height: int, limit: float) -> None:
    if width * height > limit:
        raise RequestError(f"{width} by {height} is more than the limit of {limit:,} pixels (--max-image-pixels)")


def decode_image(data: bytes, max_pixels: float = math.inf) -> Image.Image:
    """The format is told by the content. Of an animation or a TIFF of several pages, this is the first image."""
    try:
        image = _open(data)
        check_pixels(*image.size, max_pixels)
        image.load()
        return as_seen(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"this is not an image in a known format ({', '.join(_FORMATS)}, HEIC)") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"the image has too many pixels for the decoder: {error}") from None
    except Exception as error:  # damaged files make decoders raise nearly anything
        raise RequestError(f"the image cannot be decoded: {error}") from None


def is_image(data: bytes) -> bool:
    """By its header alone. A damaged one counts, so that decoding it can say what is wrong."""
    try:
        _open(data)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError) and data[4:8] != b"ftyp"
    return True


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp":
            raise
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(data), formats=["HEIF"])


def as_seen(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # viewers show an image whose metadata is damaged
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # deep grey, which `convert` would clip and not scale
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        alpha = levels != image.info.get("transparency", -1)
        image = Image.fromarray(np.where(alpha, levels * (255 / white), 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
