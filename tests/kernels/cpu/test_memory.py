import pytest
import torch

from moonlet.kernels.cpu.memory import Activations, BlockPool


@pytest.mark.parametrize("rows", [0, 255, 256, 4095, 4096])
def test_a_tensor_is_aligned_and_writable_on_both_sides_of_one_and_of_sixteen_mebibytes(rows):
    tensor = Activations().empty((rows, 2048), torch.bfloat16)
    assert tensor.shape == (rows, 2048) and tensor.dtype == torch.bfloat16
    assert tensor.is_contiguous() and tensor.data_ptr() % 64 == 0
    assert tensor.fill_(3).eq(3).all()


def test_a_block_is_reused_only_when_its_last_view_is_gone():
    pool = BlockPool()
    first = pool.empty((100,), torch.float32)
    address, view = first.data_ptr(), first[10:]
    del first
    second = pool.empty((100,), torch.float32)
    assert second.data_ptr() != address
    del view
    assert pool.empty((90,), torch.float32).data_ptr() == address


def test_only_so_many_spare_blocks_are_kept():
    pool = BlockPool(spares=2)
    tensors = [pool.empty((100,), torch.float32) for _ in range(5)]
    tensors.clear()
    assert [len(blocks) for blocks in pool._unused.values()] == [2]
