"""What a layer keeps between steps. The memory plan counts these specs, and the worker allocates them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class PagedSpec:
    """The keys and values that one attention layer keeps for each token."""

    heads: int
    key_width: int
    value_width: int
    latent: bool = False  # The values are the first `value_width` elements of the keys, so they take no room.
    window: int | None = None  # If set, a token sees only this many keys, its own included.
    # More floats for each token, of 16 bits or more, which the layer arranges within a page as it likes. If there are
    # any, its cache is a pair: that of the keys and values, and a tensor with a row of these for each page.
    extra_width: int = 0

    def bytes_per_token(self, element_bytes: int, scaled: bool) -> int:
        extra_bytes = self.extra_width * max(2, element_bytes)
        if self.latent:
            return self.heads * self.key_width * element_bytes + extra_bytes
        scale_bytes = 2 * _FLOAT32_BYTES if scaled else 0
        return self.heads * ((self.key_width + self.value_width) * element_bytes + scale_bytes) + extra_bytes


@dataclass(frozen=True)
class HiddenStateSpec:
    """A float32 hidden state for each token. It lies in the token's page, so a prefix hit brings it too."""

    width: int

    def bytes_per_token(self, element_bytes: int, scaled: bool) -> int:
        return self.width * _FLOAT32_BYTES


@dataclass(frozen=True)
class StateSpec:
    """The float32 tensors that one recurrent layer keeps for each sequence, whatever its length. They start as zeros.

    `advance(inputs, states, batch)` is the layer's recurrence. It takes the rows `[rows, input_width]` through
    `states`, which has a contiguous `[slots, *shape]` for each shape, as the `StateBatch` says. It returns the rows'
    outputs. It consists of ops and views, and changes nothing but the states, because the worker calls it too: that is
    how accepted draft tokens reach the state.
    """

    shapes: tuple[tuple[int, ...], ...]
    input_width: int
    advance: Callable[..., Any] = field(compare=False, repr=False)

    @property
    def state_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * _FLOAT32_BYTES

    @property
    def input_bytes(self) -> int:
        return self.input_width * _FLOAT32_BYTES

    def bytes_per_token(self, element_bytes: int, scaled: bool) -> int:
        return 0


LayerSpec = PagedSpec | StateSpec
CacheSpec = LayerSpec | HiddenStateSpec


def bytes_per_token(specs: Iterable[CacheSpec], element_bytes: int, scaled: bool = False) -> int:
    """Returns the size of one token in all these caches.

    `element_bytes` is the size of the KV cache's dtype. In a `scaled` cache, the key and the value of each head also
    have a float32 scale.
    """
    return sum(spec.bytes_per_token(element_bytes, scaled) for spec in specs)
