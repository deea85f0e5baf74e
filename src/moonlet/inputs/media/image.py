"""Decodes an image to what a viewer would show: upright, in proportion, in sRGB, on white."""

import contextlib
import io
import math
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import stop_if_abandoned, take
from moonlet.inputs.media.colour import from_gamma, from_profile, from_signal

# Not everything that Pillow reads: some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_PIXEL_BYTES = 16  # four copies, on the way from the decoder to an upright and opaque picture

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # we have a limit of our own
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # image generators leave notes of many megabytes


def check_pixels(width: int, height: int, limit: float) -> None:
    if width * height > limit:
        raise RequestError(f"{width} by {height} is more than the limit of {limit:,} pixels (--max-image-pixels)")


def decode_image(data: bytes, max_pixels: float = math.inf) -> Image.Image:
    """The format is told by the content. Of an animation or a TIFF of several pages, this is the first image."""
    if data.startswith(b"\x89PNG") and (b"zTXt" in data or b"iTXt" in data):  # notes are inflated with the header
        take(min(1000 * len(data), PngImagePlugin.MAX_TEXT_MEMORY))
    try:
        image = _open(data)
        check_pixels(*image.size, max_pixels)
        width, height = _stretch(image)
        check_pixels(round(image.width * width), round(image.height * height), max_pixels)
        take(round(_PIXEL_BYTES * image.width * width * image.height * height))
        if image.format == "AVIF":
            image.info["nclx_profile"] = _signal_of(data)
        return as_seen(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"this is not an image in a known format ({', '.join(_FORMATS)}, HEIC)") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"the image has too many pixels for the decoder: {error}") from None
    except Exception as error:  # damaged files make decoders raise nearly anything
        raise RequestError(f"the image cannot be decoded: {error}") from None


def resized(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """To an encoder's size, which may be the larger one. The charge covers an array of it, and a stack of those."""
    take(6 * size[0] * size[1])
    return image.resize(size, resample)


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


def _signal_of(data: bytes) -> dict[str, int] | None:
    """An AVIF's colour standard, which Pillow does not tell, in the form in which pillow-heif tells a HEIC's."""
    from moonlet.inputs.media.container import opened

    with contextlib.suppress(RequestError, IndexError), opened(data, "image") as container:
        codec = container.streams.video[0].codec_context
        return {"color_primaries": codec.color_primaries, "transfer_characteristics": codec.color_trc}
    return None


def _stretch(image: Image.Image) -> tuple[float, float]:
    """The factors for width and height, as shown, that make the pixels square. A fax's are twice as high as wide."""
    with contextlib.suppress(Exception):  # viewers show an image whose metadata is damaged
        x, y = map(float, next(image.info[key] for key in ("dpi", "resolution", "aspect") if key in image.info))
        # Past these bounds it is rounding or junk. An image without a format may have been stretched already.
        if image.format and 1.02 < max(x / y, y / x) < 4.5:
            if image.getexif().get(ExifTags.Base.Orientation, 1) > 4:
                x, y = y, x
            return max(1, y / x), max(1, x / y)
    return 1, 1


def as_seen(image: Image.Image) -> Image.Image:
    width, height = _stretch(image)  # first, since a TIFF forgets its orientation as it loads
    image.load()
    stop_if_abandoned()
    with contextlib.suppress(Exception):  # viewers show an image whose metadata is damaged
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or else it would be copied for nothing
            image = ImageOps.exif_transpose(image)
    info, inks = image.info, "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"

    if image.mode[0] in "IF":  # deep grey, which `convert` would clip and not scale
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        alpha = levels != image.info.get("transparency", -1)
        image = Image.fromarray(np.where(alpha, levels * (255 / white), 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if isinstance(profile := info.get("icc_profile"), bytes):
        image = from_profile(image, profile, inks)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if not profile and (signal := info.get("nclx_profile")):
        image = from_signal(image, signal["color_primaries"], signal["transfer_characteristics"])
    elif not profile and "srgb" not in info and 0.1 < info.get("gamma", 0) < 10:
        image = from_gamma(image, info["gamma"])
    return image if width == height else image.resize((round(image.width * width), round(image.height * height)))
