from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference

# These lie on both sides of one and two vectors of queries at every vector width, and of a task's 256 queries.
LENGTHS = [1, 4, 5, 8, 9, 16, 17, 32, 33, 256, 257]
STARTS = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)


@pytest.mark.parametrize("width", [3, 32, 44])
def test_each_sequence_attends_to_all_of_itself(native, width):
    q, k, v = (torch.randn(sum(LENGTHS), 9, width) * 2).chunk(3, dim=1)
    wanted = [
        F.scaled_dot_product_attention(*(x[start:stop].transpose(0, 1) for x in (q, k, v)), scale=0.3).transpose(0, 1)
        for start, stop in pairwise(STARTS)
    ]
    for ops in native(), Reference(EXACT):
        assert_close(ops.packed_attention(q, k, v, STARTS, 0.3), torch.cat(wanted), atol=5e-5, rtol=0)


def test_a_sequence_has_the_same_bits_beside_any_others(native):
    q, k, v = torch.randn(3, sum(LENGTHS), 2, 32)
    own = slice(STARTS[6], STARTS[7])
    alone = native(threads=1).packed_attention(q[own], k[own], v[own], STARTS[6:8] - STARTS[6], 0.2)
    for x in q, k, v:
        x[: own.start] = x[own.stop :] = torch.nan
    assert torch.equal(native().packed_attention(q, k, v, STARTS, 0.2)[own], alone)
