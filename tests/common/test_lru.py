import numpy as np

from moonlet.common.lru import LruCache
from moonlet.inputs.prompt import MediaItem


def test_the_least_recently_used_value_is_dropped():
    made, cache = [], LruCache(6, len)
    for key in "abacab":
        assert cache.get(key, lambda key=key: made.append(key) or key * 3) == key * 3
    assert made == list("abcb")


def test_the_same_bytes_in_another_shape_are_another_item():
    wide, again, tall = (
        MediaItem.of("image", np.zeros(shape, np.uint8), 1) for shape in [(30, 150), (30, 150), (150, 30)]
    )
    assert wide.digest == again.digest != tall.digest
