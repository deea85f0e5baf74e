"""Decodes an image to what a viewer would show: upright, in RGB, on white."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from moonlet.errors import RequestError

# Not everything that Pillow reads: some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 80_000_000


def decode_image(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return as_seen(image)
    except UnidentifiedImageError:
        raise RequestError(f"this is not an image in a known format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise RequestError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # damaged files make decoders raise nearly anything
        raise RequestError(f"the image cannot be decoded: {error}") from None


def as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
