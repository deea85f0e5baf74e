import pytest
import torch

from fixtures.copies import FORMATS, assert_reads, formats, stored_matrix
from moonlet import LoadError


@pytest.mark.parametrize("name", formats("pack"))
def test_the_weights_are_those_that_the_library_unpacks(name, tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS[name]))


def test_scattered_groups(tmp_path):
    """Inputs that change places with their g_idx keep their weights."""

    def swapped(tensors):
        return tensors | {"weight_packed": tensors["weight_packed"].roll(1, 1), "weight_g_idx": groups.roll(8)}

    groups = torch.arange(192, dtype=torch.int32) // 32
    matrix, exact = stored_matrix(tmp_path, FORMATS["pack asymmetric"], change=swapped)
    assert_reads(matrix, exact.roll(8, 1))


def test_words_that_are_no_whole_number_of_bits(tmp_path):
    with pytest.raises(LoadError, match="m has 5 words for 192 weights"):
        stored_matrix(tmp_path, FORMATS["pack int4"], change=lambda t: t | {"weight_packed": t["weight_packed"][:, :5]})
