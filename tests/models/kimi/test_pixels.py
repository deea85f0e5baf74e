import pytest

from moonlet.models.kimi.pixels import KimiSizing


@pytest.mark.parametrize(
    ("size", "tokens"), [((640, 480), 414), ((1920, 1080), 2691), ((1792, 1792), 4096), ((20000, 5), 256)]
)
def test_token_counts_at_the_published_limits(size, tokens):
    assert KimiSizing(14, 2, 16384, 512).tokens(size) == tokens
