"""The indexer, sparse attention and the ops on residual streams."""

import pytest
import torch

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.index_cache import Selection
from moonlet.kernels.interface import Heads, Paging
from tests.kernels.stream_checks import check_stream_ops
from tests.kernels.test_sparse import check_select_groups, check_sparse_attention, check_store_index_keys, integers

CACHES = {"16 bits": torch.float16, "8 bits": torch.float8_e4m3fn}


@pytest.mark.parametrize(("count", "width"), [(4, 64), (3, 277)])
def test_the_ops_on_streams(native, count, width):
    check_stream_ops(native(), count, width)


@pytest.mark.parametrize(("group_size", "dtype"), [(4, torch.float32), (4, torch.float16), (2, torch.float16)])
def test_the_index_write(native, group_size, dtype):
    check_store_index_keys(native(), group_size, dtype)


@pytest.mark.parametrize(("heads", "group_size", "dtype"), [(4, 4, torch.float16), (5, 2, torch.float32)])
def test_the_selection(native, heads, group_size, dtype):
    """It has more rows than a batch, more groups than a task, and a sequence without rows."""
    spans = [range(2300, 2302), range(0), range(70), range(22, 23)]
    check_select_groups(native(), spans, heads=heads, group_size=group_size, dtype=dtype)


@pytest.mark.parametrize(("group_size", "count"), [(4, 9), (4, 150), (2, 9), (16, 2)])
def test_sparse_attention_in_each_type_of_cache(native, group_size, count):
    check_sparse_attention(native(), group_size, count)
    check_sparse_attention(native(exact=False), group_size, count, tolerance=5e-3)
    check_sparse_attention(native(exact=False, cache=CACHES["8 bits"]), group_size, count, tolerance=0.25)


@pytest.mark.parametrize("cache_type", CACHES)
def test_scattered_groups_give_the_bits_of_dense_attention_over_the_same_keys(native, cache_type):
    ops = native(exact=False, cache=CACHES[cache_type])
    length = 603
    keys, values = torch.randn(2, length, 2, 64)
    q = torch.randn(1, 4, 64)
    in_order = torch.arange(length, dtype=torch.int32)
    groups = torch.randperm(152).int()
    dense, scattered = (ops.new_cache(PagedSpec(2, 64, 64), 38) for _ in range(2))
    ops.store(dense, Heads(keys, values), in_order)
    ops.store(scattered, Heads(keys, values), groups[in_order // 4] * 4 + in_order % 4)

    lengths = integers([length])
    wanted = ops.paged_attention(q, dense, Paging(in_order, lengths, integers([0, 1]), in_order[None, :38]), 0.1)
    for threads in 1, 3:
        ops.threads = threads
        assert torch.equal(ops.sparse_attention(q, scattered, Selection(groups[None], lengths), 4, 0.1), wanted)
