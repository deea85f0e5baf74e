import pytest
import torch

from fixtures.copies import FORMATS, assert_reads, source_of, stored_matrix
from moonlet import LoadError


# compressed-tensors unpacks NVFP4 in bfloat16, which errs by up to 2**-8 in the scale and again in the product.
@pytest.mark.parametrize(("name", "error"), [("modelopt", 0), ("quark", 0), ("mxfp4", 0), ("nvfp4", 2**-7)])
def test_the_weights_are_the_copys(name, error, tmp_path):
    assert_reads(*stored_matrix(tmp_path, FORMATS[f"fp4 {name}"]), error)


@pytest.mark.parametrize(
    ("values", "overall", "factor"),
    [("weight", "weight_scale_2", 3 * 4), ("weight_packed", "weight_global_scale", 3 / 4)],
)
def test_one_global_scale_multiplies_and_the_other_divides(values, overall, factor, tmp_path):
    tensors = {
        f"m.{values}": torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8),
        "m.weight_scale": torch.tensor([[3.0]]).to(torch.float8_e4m3fn),
        f"m.{overall}": torch.tensor([4.0]),
    }
    sizes = [size * factor for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    read = source_of(tmp_path, tensors).matrix("m", (1, 16)).read(slice(0, 1))
    assert read.float().tolist() == [sizes + [-size for size in sizes]]


def test_a_scale_of_the_inputs_that_changes_the_result_is_not_dropped(tmp_path):
    with pytest.raises(LoadError, match="pre_quant_scale"):
        stored_matrix(tmp_path, FORMATS["fp4 modelopt"], change=lambda t: t | {"pre_quant_scale": torch.ones(192)})
