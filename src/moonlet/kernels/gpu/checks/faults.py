"""How a wrong result is told from rounding, and how an error is put in one line."""

import torch
from torch import Tensor


def wrong_rows(got: Tensor, wanted: Tensor, products: torch.dtype) -> int:
    """Counts the rows that differ by more than rounding explains, so that one bad tile is not lost among good ones."""
    got = got.reshape(len(got), -1)
    wanted = wanted.reshape(len(wanted), -1)
    if not got.is_floating_point():
        return int((got != wanted).any(1).sum())
    # bfloat16 rounds by up to 0.4%, a few times over, and an 8-bit cache by up to 6%.
    tolerance = 0.15 if got.itemsize == 1 else 1e-3 if products == torch.float32 else 0.03
    sizes = wanted.float().norm(dim=1)
    errors = (got.float() - wanted.float()).norm(dim=1)
    return int((~(errors <= tolerance * torch.maximum(sizes, sizes.median()))).sum())  # NaN counts as wrong.


def cause_of(error: BaseException) -> str:
    """Triton's compiler ends its message with the cause, and torch begins with it."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line[:200]}"
