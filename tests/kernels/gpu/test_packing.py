import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from fixtures.gpu_offline import CARDS
from moonlet.kernels.formats import INT4
from moonlet.kernels.gpu.packing import pack
from moonlet.kernels.interface import CPU
from moonlet.kernels.matrix import Matrix


@pytest.mark.parametrize("architecture", ["sm_90", "sm_80", "gfx950"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_stack_takes_the_bytes_of_its_matrices_and_gives_them_back(name, architecture):
    matrices = [random_matrix(FORMATS[name], 48, 512) for _ in range(2)]
    stack = pack(CARDS[architecture], CPU, matrices, 2, False)
    assert sum(plane.untyped_storage().nbytes() for plane in stack.planes if plane is not None) == 2 * sum(
        tensor.nbytes for tensor in matrices[0].tensors.values()
    )
    assert torch.equal(stack.matrix(1).float(), matrices[1].float())


def test_int4_words_are_as_drawn():
    codes = torch.arange(32, dtype=torch.uint8)[None]
    matrices = [Matrix.from_codes(INT4, part, torch.ones(1)) for part in (codes & 15, codes >> 4)]
    low, high = (pack(CARDS["sm_90"], CPU, [matrix], 1, False) for matrix in matrices)
    words = [stack.planes.main.flatten().tolist() for stack in (low, high)]
    inputs = [[(a >> 4 * n & 15) + 16 * (b >> 4 * n & 15) for n in range(8)] for a, b in zip(*words, strict=True)]
    assert inputs[:2] == [[0, 8, 16, 24, 1, 9, 17, 25], [2, 10, 18, 26, 3, 11, 19, 27]]
