import numpy as np
import torch

from moonlet.prompt import MediaItem
from moonlet.runner.encodings import EncoderCache


def item(*shape):
    return MediaItem.of("image", np.zeros(shape, np.uint8), 1)


def test_the_least_recently_used_item_is_dropped():
    encoded = []
    cache = EncoderCache(lambda item: encoded.append(len(item.data)) or torch.zeros(10), capacity=80)
    for size in 1, 2, 1, 3, 1, 2:
        cache.rows(item(size))
    assert encoded == [1, 2, 3, 2]


def test_the_same_bytes_in_another_shape_are_another_item():
    assert item(30, 150).digest == item(30, 150).digest != item(150, 30).digest
