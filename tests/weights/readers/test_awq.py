import pytest
import torch

from fixtures.copies import FORMATS, assert_reads, formats, source_of, stored_matrix


@pytest.mark.parametrize("name", formats("awq", "auto_awq"))
def test_the_weights_are_exactly_the_copys(name, tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS[name]))


def test_a_word_worked_by_hand(tmp_path):
    tensors = {
        "m.qweight": torch.full((32, 1), 0x76543210, dtype=torch.int32),
        "m.qzeros": torch.tensor([[0x10000000]], dtype=torch.int32),
        "m.scales": torch.ones(1, 8).half(),
    }
    matrix = source_of(tmp_path, tensors, {"quant_method": "awq"}).matrix("m", (8, 32))
    assert matrix.read(slice(0, 8)).float()[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7 - 1]
