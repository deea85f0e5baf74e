import pytest

from fixtures.copies import FORMATS, assert_reads, formats, fp8, stored_matrix
from moonlet import LoadError


@pytest.mark.parametrize("name", [name for name in formats("bytes") if name != "bytes inverted"])
def test_the_weights_are_exactly_the_copys(name, tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS[name]))


def test_inverted_scales_divide(tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS["bytes inverted"]), 2**-21)


def test_blocks_that_the_config_does_not_describe(tmp_path):
    with pytest.raises(LoadError, match=r"m.weight_scale_inv has shape \[3, 6\]"):
        stored_matrix(tmp_path, fp8({"quant_method": "fp8", "weight_block_size": [64, 64]}, (32, 32)))


def test_bytes_without_their_scale_are_not_taken_for_weights(tmp_path):
    with pytest.raises(LoadError, match=r"lacks m\.weight_scale"):
        stored_matrix(tmp_path, FORMATS["bytes fp8"], change=lambda tensors: {"weight": tensors["weight"]})
