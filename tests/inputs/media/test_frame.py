import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from fixtures.films import film, first_frame, tagged
from fixtures.samples import picture


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_all_eight_orientations(turn, mirrored):
    stored = picture(32, 16)
    data = film([stored], adjust=lambda out: out.streams.video[0].set_display_rotation(turn, hflip=mirrored))
    turned = stored.rotate(turn, expand=True)
    assert np.array_equal(first_frame(data), ImageOps.mirror(turned) if mirrored else turned)


@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize(("levels", "black", "luma", "chroma"), [(1, 16, 219, 224), (2, 0, 255, 255)])
def test_the_tagged_matrix_and_range_are_used(matrix, red, blue, levels, black, luma, chroma):
    r, g, b = colour = np.array([0.8, 0.2, 0.4])
    y = red * r + (1 - red - blue) * g + blue * b
    coded = black + luma * y, 128 + chroma * (b - y) / (2 - 2 * blue), 128 + chroma * (r - y) / (2 - 2 * red)
    frame = av.VideoFrame.from_ndarray(np.tile(np.round(coded).astype(np.uint8)[:, None, None], (16, 32)), "yuv444p")
    data = film([frame], codec="libx264", pixels="yuv444p", adjust=tagged(colorspace=matrix, color_range=levels))
    assert first_frame(data).getpixel((4, 4)) == pytest.approx(colour * 255, abs=2)


def test_transparency_is_blended_onto_white():
    frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 4), np.uint8), "rgba")
    assert first_frame(film([frame], format="mov", codec="png", pixels="rgba")).getpixel((0, 0)) == (255, 255, 255)


def test_an_interlaced_frame_is_not_combed():
    woven = Image.fromarray(np.tile(np.array([[0], [255]], np.uint8), (16, 32)))
    shown = first_frame(film([woven], codec="libx264", pixels="yuv420p", options={"qp": "1", "flags": "+ildct"}))
    assert shown.size == (32, 32) and np.std(shown) < 2
