import pytest
import torch

from fixtures.real_card import DEVICE
from moonlet.kernels.gpu.floor import attention
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import BFLOAT, FP8, close
from tests.kernels.gpu.paged_steps import GROUPED, LATENT, RAGGED, check_step

# The floor's tiles grow with a sequence's tokens on average, so the second of these steps goes through SDPA.
STEPS = {"few tokens": (RAGGED[:4], 0), "prompts": ([(1, 90), (1, 3), (70, 200), (33, 33)], 2)}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("shape", [GROUPED, LATENT])
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        (EXACT, {}),
        (BFLOAT, {"window": 40}),
        (FP8, {"sinks": True}),
        (EXACT, {"window": 7, "sinks": True}),
        (EXACT, {"window": 7, "sees_ahead": True}),
    ],
)
def test_paged_attention(precision, options, shape, step):
    sizes, decoding = STEPS[step]
    check_step(Floor(precision, DEVICE), *shape, sizes, decoding=decoding, **options)


def test_a_step_is_taken_in_pieces_that_fit_and_only_as_far_as_its_bounds(monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2**15)
    check_step(Floor(EXACT, DEVICE), *GROUPED, RAGGED, bounds=lambda: (6, 1500))


def test_attention_without_a_cache_in_pieces(monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2000)
    q = torch.randn(150, 4, 72)
    k = torch.randn(150, 2, 72)
    v = torch.randn(150, 2, 40)
    begins = (torch.arange(150) // 104 * 104).int()
    operands = q, k, v, begins, (begins + 104).clamp(max=150)
    got = Floor(BFLOAT, DEVICE).attention(*(each.to(DEVICE) for each in operands), 0.1)
    close(got.cpu(), Reference(EXACT).attention(*operands, 0.1), BFLOAT)
