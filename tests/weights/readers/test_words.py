import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from moonlet.weights.readers.words import unpack


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("count", [1, 32, 77])
def test_codes_come_back_as_the_library_packed_them(bits, count):
    codes = torch.randint(2**bits, (5, count))
    words = pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)
    assert unpack(words, bits, count).tolist() == codes.tolist()
