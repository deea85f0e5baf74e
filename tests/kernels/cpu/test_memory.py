import pytest
import torch

from moonlet.kernels.cpu.memory import uninitialized


@pytest.mark.parametrize("rows", [0, 1023, 1024, 1025])
def test_a_tensor_is_aligned_and_writable_on_both_sides_of_four_mebibytes(rows):
    tensor = uninitialized((rows, 2048), torch.bfloat16)
    assert tensor.shape == (rows, 2048) and tensor.dtype == torch.bfloat16
    assert tensor.is_contiguous() and tensor.data_ptr() % 64 == 0
    assert tensor.fill_(3).eq(3).all()
