import pytest
import torch

from fixtures.copies import FORMATS, assert_reads, formats, gptq, source_of, stored_matrix
from moonlet import LoadError


@pytest.mark.parametrize("name", formats("gptq", "auto_gptq", "auto_round"))
def test_the_weights_are_exactly_the_copys(name, tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS[name]))


@pytest.mark.parametrize(("format", "zero"), [("gptq", 0x77777777), ("gptq_v2", -0x77777778)])
def test_a_word_worked_by_hand(format, zero, tmp_path):
    tensors = {
        "m.qweight": torch.full((4, 8), 0x76543210, dtype=torch.int32),
        "m.qzeros": torch.tensor([[zero]], dtype=torch.int32),
        "m.scales": torch.full((1, 8), 0.5).half(),
    }
    matrix = source_of(tmp_path, tensors, {"quant_method": "gptq", "format": format}).matrix("m", (8, 32))
    assert matrix.read(slice(2, 3)).float().tolist() == [[-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5] * 4]


def test_a_short_last_group_is_not_taken_for_equal_ones(tmp_path):
    assert_reads(*stored_matrix(tmp_path, gptq(size=128, g_idx=False), (96, 160)))


def test_a_module_may_differ_from_the_rest(tmp_path):
    rest = {"bits": 4, "group_size": 128, "sym": True, "dynamic": {"+:m": {"bits": 8, "group_size": 32, "sym": False}}}
    assert_reads(*stored_matrix(tmp_path, gptq(8, 32), **rest))


def test_symmetric_weights_keep_no_zero_points(tmp_path):
    assert stored_matrix(tmp_path, FORMATS["gptq"])[0].format.offsets is None


def test_the_bias_of_zeros_that_autogptq_added_is_left(tmp_path):
    assert_reads(*stored_matrix(tmp_path, gptq(), change=lambda tensors: tensors | {"bias": torch.zeros(96)}))


@pytest.mark.parametrize(
    ("format", "lie", "message"),
    [
        (gptq(desc_act=True), {"desc_act": False}, "denies desc_act"),
        (gptq(), {"sym": True}, "not symmetric"),
        (gptq(sym=True, version=2), {"checkpoint_format": "gptq"}, "the format wrong"),
    ],
)
def test_a_config_that_its_tensors_contradict_is_not_served(format, lie, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        stored_matrix(tmp_path, format, **lie)[0].read(slice(0, 96))


def test_a_group_past_the_last_never_reaches_a_kernel(tmp_path):
    matrix, _ = stored_matrix(tmp_path, gptq(desc_act=True), change=lambda t: t | {"g_idx": t["g_idx"] + 1})
    with pytest.raises(LoadError, match="g_idx of m"):
        matrix.read(slice(0, 96))
