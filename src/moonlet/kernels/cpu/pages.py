"""One layer's cache, in the layout that `native/cache.h` draws."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.cpu.library import Field
from moonlet.kernels.cpu.memory import untouched
from moonlet.kernels.cpu.panels import SHORT_GROUP_SIZE, TYPES
from moonlet.kernels.interface import PAGE_SIZE


@dataclass(frozen=True)
class Pages:
    shape: PagedSpec
    keys: Tensor
    values: Tensor | None
    scales: Tensor | None

    @classmethod
    def allocate(cls, shape: PagedSpec, count: int, dtype: torch.dtype, empty: Callable[..., Tensor]) -> "Pages":
        pages = (shape.heads, count)
        stride = shape.value_width + -shape.value_width % 16
        keys = empty((*pages, shape.key_width + -shape.key_width % 8, PAGE_SIZE), dtype)
        values = None if shape.latent else empty((*pages, PAGE_SIZE, stride), dtype)
        scales = untouched((*pages, 2, PAGE_SIZE), torch.float32) if not dtype.is_floating_point else None
        return cls(shape, keys, values, scales)

    @property
    def fields(self) -> tuple[Field, ...]:
        sizes = *self.keys.shape[:2], self.shape.key_width, self.shape.value_width
        return self.keys, self.values, self.scales, TYPES[self.keys.dtype], *sizes

    @property
    def page_views(self) -> list[Tensor]:
        """Every tensor here is `[heads, pages, ...]`."""
        return [each.flatten(2).transpose(0, 1) for each in vars(self).values() if isinstance(each, Tensor)]

    def read_keys(self, pages: Tensor) -> Tensor:
        """As float32 `[tokens, heads, width]`."""
        keys = self.keys[:, pages]
        if self.scales is not None:
            pairs = keys.view(*keys.shape[:2], -1, PAGE_SIZE, 2)
            keys = pairs.transpose(3, 4).flatten(2, 3) * self.scales[:, pages, :1]
        return keys[:, :, : self.shape.key_width].permute(1, 3, 0, 2).flatten(0, 1).float()


def suits_integers(shape: PagedSpec) -> bool:
    """One scale must serve a whole key. A latent one has two parts, which may differ in size a hundredfold."""
    return not shape.latent and max(shape.key_width, shape.value_width) <= SHORT_GROUP_SIZE
