"""The tables between e4m3 and the form of FP8 that `native/fp8.h` draws."""

from functools import cache

import torch
from torch import Tensor

MOST_DOUBLINGS = 15  # from e4m3's lowest exponent to its highest
SHORTS_PER_UNIT = 32  # the int16 that an e4m3 of 1 widens to


@cache
def recoding_tables() -> Tensor:
    """`[doublings, 256]`: the byte for each e4m3 after it has been doubled so often. NaN gives 480."""
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(480)
    doubled = (values * 2.0 ** torch.arange(MOST_DOUBLINGS + 1)[:, None]).clamp(-480, 480)
    steps = (doubled * SHORTS_PER_UNIT / 8).round()
    exponents = (torch.frexp(steps).exponent - 4).clamp(min=0)  # the least that leaves a mantissa below 16
    mantissas = (steps / 2**exponents).int()
    return (mantissas << 3 | exponents).to(torch.uint8)


def to_e4m3(recoded: Tensor) -> Tensor:
    """From `[outputs, inputs]` bytes, in the order that they have in a lane."""
    in_order = recoded.view(torch.int8).unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1)
    shorts = (in_order & -8).short() << (in_order & 7)
    return (shorts.half() / SHORTS_PER_UNIT).to(torch.float8_e4m3fn)
