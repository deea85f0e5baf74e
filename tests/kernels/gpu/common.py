import torch

from fixtures.gpu_offline import CARDS
from fixtures.real_card import HAS_CARD, HostStream
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.interface import CPU, EXACT, Precision
from moonlet.kernels.reference import Reference

HALF = Precision(torch.float16, torch.float16)
BFLOAT = Precision(torch.bfloat16, torch.bfloat16)
FP8 = Precision(torch.float16, torch.float8_e4m3fn)
SIXTEEN_BITS = [HALF, BFLOAT] if HAS_CARD else [HALF]  # The interpreter has no bfloat16 arithmetic.


def backend(precision=EXACT, processors=2, architecture="sm_90"):
    """It takes tensors on the host. Its kernels run on the machine's card, or else are interpreted as this one's."""
    card = Card("interpreter", architecture, processors, CARDS[architecture].shared_bytes)
    return Triton(precision, CPU, HostStream(card, CPU))


def both(ops, matrices, gated=False):
    return [(each, each.pack(matrices, len(matrices), gated)) for each in (ops, Reference(EXACT))]


def close(got, wanted, precision):
    tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[precision.activations]
    assert (got.float() - wanted).norm() < tolerance * wanted.float().norm()


def launched(ops):
    """Returns a list that gets each task that is launched from now on."""
    tasks = []
    run = ops.stream.run

    def noting(task):
        tasks.append(task)
        run(task)

    ops.stream.run = noting
    return tasks
