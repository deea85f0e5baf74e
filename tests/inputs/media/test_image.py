import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from fixtures.samples import encoded, picture
from moonlet import RequestError
from moonlet.inputs.media.image import decode_image

pillow_heif.register_heif_opener()
PHOTO = picture(64, 40)


def distance(image, wanted):
    assert (image.mode, image.size) == ("RGB", wanted.size)
    return np.abs(np.asarray(image, int) - np.asarray(wanted.convert("RGB"), int)).mean()


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "JPEG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_formats(format):
    assert distance(decode_image(encoded(PHOTO, format)), PHOTO) < 8


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0junk"}),
    ],
)
def test_forms_within_a_format(mode, format, options):
    image = PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)
    assert distance(decode_image(encoded(image, format, **options)), PHOTO) < 8


def test_a_palettes_transparent_colour_is_white():
    image = Image.new("P", (2, 2))
    assert decode_image(encoded(image, transparency=0)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_phone_photo_is_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # to view, turn a quarter clockwise
    sideways = encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), format, exif=exif.tobytes())
    assert distance(decode_image(sideways), PHOTO) < 8


def test_transparency_is_blended_onto_white():
    image = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]], np.uint8))
    assert np.asarray(decode_image(encoded(image))).tolist() == [[[255] * 3, [127] * 3, [9, 8, 7]]]


def test_sixteen_bit_grey_is_scaled():
    grey = PHOTO.convert("L")
    assert distance(decode_image(encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey) == 0


@pytest.mark.parametrize(("data", "cause"), [(b"hello", "known format"), (encoded(PHOTO)[:300], "truncated")])
def test_what_cannot_be_decoded_says_why(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode_image(data)


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(RequestError, match="limit of 80,000,000 pixels"):
        decode_image(encoded(Image.new("1", (9000, 9000)))[:100], 80_000_000)


@pytest.mark.parametrize(
    ("format", "dpi", "size"),
    [
        ("TIFF", (204, 98), (64, 83)),
        ("TIFF", (204, 391), (123, 40)),
        ("PNG", (200, 100), (64, 80)),
        ("JPEG", (200, 100), (64, 80)),
        ("JPEG", (300, 299), (64, 40)),
        ("JPEG", (300, 1), (64, 40)),
        ("TIFF", (0, 0), (64, 40)),
    ],
)
def test_unequal_resolutions_are_evened_out_unless_they_are_junk(format, dpi, size):
    assert decode_image(encoded(PHOTO, format, dpi=dpi)).size == size


@pytest.mark.parametrize("format", ["TIFF", "PNG"])
def test_resolutions_are_those_of_the_image_before_it_is_turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(encoded(PHOTO, format, dpi=(200, 100), exif=exif.tobytes())).size == (80, 64)


@pytest.mark.parametrize("add", [PngImagePlugin.PngInfo.add_text, PngImagePlugin.PngInfo.add_itxt])
def test_a_png_with_a_long_note(add):
    add(notes := PngImagePlugin.PngInfo(), "workflow", "node " * 10**6, zip=True)
    assert distance(decode_image(encoded(PHOTO, pnginfo=notes)), PHOTO) == 0
