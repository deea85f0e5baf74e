import pytest
import torch

from fixtures.card import OnCard
from moonlet import EngineError
from moonlet.weights.registry import WeightRegistry


@pytest.mark.parametrize("keep_in_ram", [True, False])
def test_weights_come_back_from_wherever_they_were_put(keep_in_ram, tmp_path):
    in_ram = torch.randn(300, 100)
    on_card = torch.randn(70, 9)
    wanted = in_ram.clone(), on_card.clone()
    registry = WeightRegistry()
    registry.add({"rows": [in_ram[100:200]], "planes": (None, on_card[3:].as_subclass(OnCard))})

    registry.save(tmp_path, keep_in_ram)
    registry.release()
    assert on_card.untyped_storage().nbytes() == 0
    assert in_ram[:100].equal(wanted[0][:100]) and in_ram[200:].equal(wanted[0][200:])
    registry.restore()
    assert in_ram.equal(wanted[0]) and on_card.equal(wanted[1])


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EngineError, match=r"could not be written to .*file"):
        WeightRegistry().save(tmp_path / "file", keep_in_ram=False)
