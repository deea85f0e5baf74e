import pytest
import torch

from fixtures.card import PretendFloor
from fixtures.low_rank import LOW_RANK_FORMS, check_low_rank
from moonlet.kernels.gpu.floor import low_rank
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU, EXACT
from moonlet.kernels.low_rank import NO_ADAPTER, LowRankTable, Segment
from moonlet.kernels.transfer import upload
from tests.kernels.gpu.common import HALF


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(form, monkeypatch):
    check_low_rank(Floor(EXACT, CPU), form)
    monkeypatch.setattr(low_rank, "TILE_ELEMENTS", 1)
    check_low_rank(Floor(HALF, CPU), form, torch.float16, tolerance=2e-3)


def test_one_graph_holds_the_updates_and_is_recorded_again_only_when_the_adapters_change():
    ops = PretendFloor(EXACT)
    try:
        table = LowRankTable((1, 4, 8), 2, 1, torch.float32, ops.device)
        x = torch.ones((3, 8), device=ops.device)
        out = torch.zeros((3, 4), device=ops.device)
        slots = upload(torch.tensor([1, NO_ADAPTER, 0], dtype=torch.int32).numpy(), ops.device)
        replay = ops.capture(lambda: ops.low_rank(x, table, slots, out, accumulate=False))
        # With factors of ones, each output is the rank times the eight inputs.
        for slot, rank, wanted in (1, 2, [16, 0, 0]), (0, 3, [16, 0, 24]), (1, 1, [8, 0, 24]):
            factors = torch.ones(1, rank, 8), torch.ones(1, 4, rank), torch.ones(1, rank)
            table.set_slot(slot, [Segment.pack(*factors, 0, torch.float32)])
            replay()
            replay()
            assert out[:, 0].tolist() == wanted
        assert ops.driver.recordings == 4
    finally:
        ops.driver.__exit__(None, None, None)
