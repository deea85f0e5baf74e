import torch

from fixtures.gpu_offline import CARDS
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.interface import CPU, EXACT, Precision
from moonlet.kernels.reference import Reference

HALF, FP8 = Precision(torch.float16, torch.float16), Precision(torch.float16, torch.float8_e4m3fn)


def backend(precision=EXACT, processors=2, architecture="sm_90"):
    """Triton's interpreter, with the tiles and the layout of a card."""
    card = Card("interpreter", architecture, processors, CARDS[architecture].shared_bytes)
    return Triton(precision, CPU, Stream(card, CPU))


def both(ops, matrices, gated=False):
    return [(each, each.pack(matrices, len(matrices), gated)) for each in (ops, Reference(EXACT))]


def close(got, wanted, precision):
    assert (got.float() - wanted).norm() < (1e-5 if precision == EXACT else 3e-3) * wanted.float().norm()
