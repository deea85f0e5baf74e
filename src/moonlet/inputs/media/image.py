"""Decodes an image to what a viewer would show: upright, in proportion, in sRGB, and on white."""

import contextlib
import io
import math
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from moonlet.common.errors import RequestError
from moonlet.inputs.media.colour import from_gamma, from_profile, from_signal
from moonlet.inputs.media.resize import ALPHA

# Pillow reads more formats, but some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # We have a limit of our own.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Image generators leave notes of many megabytes.


def check_pixels(width: int, height: int, limit: float) -> None:
    if width * height > limit:
        raise RequestError(f"{width} by {height} is more than the limit of {limit:,.0f} pixels (--max-image-pixels)")


def decode_image(data: bytes, max_pixels: float = math.inf) -> Image.Image:
    """The content tells the format. For an animation or a TIFF of several pages, this returns the first image."""
    try:
        image = _open(data)
        check_pixels(*image.size, max_pixels)
        check_pixels(*_stretched(image.size, _stretch_factors(image)), max_pixels)
        if image.format == "AVIF":
            image.info["nclx_profile"] = _avif_signal(data)
        return as_seen(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"this is not an image in a known format ({', '.join(_FORMATS)}, HEIC)") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"the image has too many pixels for the decoder: {error}") from None
    except Exception as error:  # Damaged files make decoders raise nearly anything.
        raise RequestError(f"the image cannot be decoded: {error}") from None


def is_image(data: bytes) -> bool:
    """Only the header is read. A damaged image counts, so that decoding it can say what is wrong."""
    try:
        _open(data)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError) and not _is_iso_container(data)
    return True


def as_seen(image: Image.Image) -> Image.Image:
    """Returns the picture in RGB, as a viewer shows it."""
    stretch = _stretch_factors(image)  # This comes first, since a TIFF forgets its orientation as it loads.
    image.load()
    with contextlib.suppress(Exception):  # Viewers show an image whose metadata is damaged.
        if _orientation(image) != 1:  # Pillow would copy an upright image for nothing.
            image = ImageOps.exif_transpose(image)
    info = image.info
    profile_mode = _profile_mode(image)
    if image.mode[0] in "IF":
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = _in_mode(image, "RGBA")
        alpha = image.getchannel("A")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = _to_srgb(image, info, profile_mode)
    if alpha:
        image.info[ALPHA] = alpha
    return image if stretch == (1, 1) else image.resize(_stretched(image.size, stretch))


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if not _is_iso_container(data):
            raise
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(data), formats=["HEIF"])


def _is_iso_container(data: bytes) -> bool:
    """HEIC and AVIF start as MP4 does."""
    return data[4:8] == b"ftyp"


def _avif_signal(data: bytes) -> dict[str, int] | None:
    """Pillow does not tell an AVIF's colour standard. This returns it in the form that pillow-heif uses for a HEIC."""
    from moonlet.inputs.media.container import open_container

    with contextlib.suppress(RequestError, IndexError), open_container(data, "image", math.inf) as container:
        codec = container.streams.video[0].codec_context
        if codec:
            return {"color_primaries": codec.color_primaries, "transfer_characteristics": codec.color_trc}
    return None


def _orientation(image: Image.Image) -> int:
    """EXIF's number for it: 1 is upright, and from 5 on the width and the height are swapped."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _stretch_factors(image: Image.Image) -> tuple[float, float]:
    """Returns the factors for the shown width and height that make the pixels square. A fax's are twice as high."""
    if not image.format:  # It was made in memory, and may have been stretched already.
        return 1, 1
    with contextlib.suppress(Exception):  # Viewers show an image whose metadata is damaged.
        densities = next(image.info[key] for key in ("dpi", "resolution", "aspect") if key in image.info)
        across, down = map(float, densities)
        if 1.02 < max(across / down, down / across) < 4.5:  # A ratio outside these bounds is rounding or junk.
            if _orientation(image) >= 5:
                across, down = down, across
            return max(1, down / across), max(1, across / down)
    return 1, 1


def _stretched(size: tuple[int, int], factors: tuple[float, float]) -> tuple[int, int]:
    return round(size[0] * factors[0]), round(size[1] * factors[1])


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's `convert` would clip."""
    levels = np.nan_to_num(np.asarray(image))
    white = 65535
    if image.mode == "F":
        white = 1 if levels.max() <= 1 else 255
    opaque = levels != image.info.get("transparency", -1)
    return Image.fromarray(np.where(opaque, levels * (255 / white), 255).round().clip(0, 255).astype(np.uint8))


def _profile_mode(image: Image.Image) -> str:
    """Returns the mode that the image's ICC profile describes, if it has one."""
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _to_srgb(image: Image.Image, info: dict[Any, Any], profile_mode: str) -> Image.Image:
    profile = info.get("icc_profile")
    if profile and isinstance(profile, bytes):
        return _in_mode(from_profile(image, profile, profile_mode), "RGB")
    image = _in_mode(image, "RGB")
    signal = info.get("nclx_profile")
    if signal:
        return from_signal(image, signal["color_primaries"], signal["transfer_characteristics"])
    if "srgb" not in info and 0.1 < info.get("gamma", 0) < 10:
        return from_gamma(image, info["gamma"])
    return image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)
