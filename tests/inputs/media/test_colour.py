import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from fixtures.films import film, first_frame, tagged
from fixtures.samples import encoded, picture
from moonlet.inputs.media.image import decode_image

pillow_heif.register_heif_opener()

# Red, green and blue in XYZ under D50, from each space's published profile.
SRGB = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])
ADOBE = np.array([[0.6097, 0.3111, 0.0195], [0.2053, 0.6257, 0.0609], [0.1492, 0.0632, 0.7446]])
P3 = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
COLOUR = 200, 60, 90


def light(levels):
    """sRGB's curve, above its short straight part."""
    return ((np.array(levels) / 255 + 0.055) / 1.055) ** 2.4


def flat(signal):
    return Image.fromarray(np.tile(np.round(np.array(signal) * 255).astype(np.uint8), (16, 16, 1)).squeeze())


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    table, place = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table, place = table + struct.pack(">4sII", name, place, len(data)), place + len(data)
    header = struct.pack(">I4xI4s4s4s12x4s28x", place, 2 << 24, kind, space, connection, b"acsp")
    return (header + xyz([0.9642, 1, 0.8249])[8:]).ljust(128, b"\0") + table + b"".join(tags.values())


def xyz(values):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(value * 65536) for value in values))


def curve(gamma):
    return struct.pack(">4s4xIH2x", b"curv", 1, round(gamma * 256))


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("HEIF", "RGB")])
@pytest.mark.parametrize("primaries", [ADOBE, P3])
def test_rgb_profiles(primaries, format, mode):
    tags = {c + b"XYZ": xyz(row) for c, row in zip([b"r", b"g", b"b"], primaries, strict=True)}
    icc = profile(b"RGB ", tags | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], curve(2.2)))
    stored = flat((light(COLOUR) @ SRGB @ np.linalg.inv(primaries)) ** (1 / 2.2))
    data = encoded(stored.quantize() if mode == "P" else stored.convert(mode), format, icc_profile=icc, quality=100)
    assert decode_image(data).getpixel((4, 4)) == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_a_grey_profile(mode):
    data = encoded(flat([light(150)]).convert(mode), icc_profile=profile(b"GRAY", {b"kTRC": curve(1)}))
    assert decode_image(data).getpixel((4, 4)) == pytest.approx([150] * 3, abs=2)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_cmyk_profile(format):
    """A press on which only cyan marks the paper, and marks it black."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] * 8 + [0, 128, 128] * 8)
    table = struct.pack(">4s4x4B9i", b"mft1", 4, 3, 2, 0, *[65536, 0, 0, 0] * 2, 65536) + ramp * 4 + corners + ramp * 3
    icc = profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    data = encoded(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), format, icc_profile=icc)
    assert decode_image(data).getpixel((4, 4)) == pytest.approx([0] * 3, abs=3)


@pytest.mark.parametrize(
    "icc",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"junk",
        profile(b"GRAY", {b"kTRC": curve(1)}),
    ],
    ids=["sRGB", "damaged", "unfit"],
)
def test_profiles_that_change_nothing(icc):
    assert np.array_equal(decode_image(encoded(picture(32, 16), icc_profile=icc)), picture(32, 16))


@pytest.mark.parametrize(("gamma", "stored", "shown"), [(45455, 150, 150), (100000, 255 * light(150), 150), (0, 9, 9)])
def test_a_pngs_gamma(gamma, stored, shown):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", gamma))
    data = encoded(flat([stored / 255] * 3), pnginfo=chunks)
    assert decode_image(data).getpixel((4, 4)) == pytest.approx([shown] * 3, abs=2)


@pytest.mark.slow
def test_display_p3_by_its_name():
    stored = flat(1.055 * (light(COLOUR) @ SRGB @ np.linalg.inv(P3)) ** (1 / 2.4) - 0.055)
    tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6, "full_range_flag": 1}
    avif = encoded(stored, "AVIF", quality=100).replace(b"nclx\0\1", b"nclx\0\x0c")
    shown = [
        first_frame(film([stored], adjust=tagged(color_primaries=12, color_trc=1))),
        decode_image(encoded(stored, "HEIF", quality=100, **tags)),
        decode_image(avif),
    ]
    assert [image.getpixel((4, 4)) for image in shown] == [pytest.approx(COLOUR, abs=5)] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("transfer", "signals"), [(16, [0, 0.38, 0.58, 0.65, 0.75]), (18, [0, 0.38, 0.75, 0.87, 1])])
def test_hdr_keeps_paper_bright_and_highlights_apart(transfer, signals):
    """The signals are those of ITU-R BT.2408 for black, a grey card and paper, and then 400 and 1,000 nits."""

    def shown(signal):
        return first_frame(film([flat(signal)], adjust=tagged(color_primaries=9, color_trc=transfer))).getpixel((4, 4))

    black, card, paper, lamp, sun = (shown([signal] * 3)[1] for signal in signals)
    assert black < 3 and 70 < card < 120 and 195 < paper < lamp - 5 < sun - 10
    red, green, _ = shown([signals[2], signals[1], signals[1]])
    assert red - green > 1.2 * 255 * (signals[2] - signals[1])  # not washed out
