import pytest

from moonlet.kernels.gpu.floor import sparse
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU, EXACT
from tests.kernels.test_sparse import check_select_groups, check_sparse_attention

STEPS = {
    "mixed": [range(298, 300), range(0), range(140), range(22, 23)],
    "decoding": [range(99, 100), range(1), range(23, 24)],
    "within the budget": [range(3, 14)],
}


@pytest.mark.parametrize("step", STEPS)
def test_the_selection(step, monkeypatch):
    monkeypatch.setattr(sparse, "ELEMENTS_AT_ONCE", 50_000)
    check_select_groups(Floor(EXACT, CPU), STEPS[step], count=9)


def test_sparse_attention():
    check_sparse_attention(Floor(EXACT, CPU))
