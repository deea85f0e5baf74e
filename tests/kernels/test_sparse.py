"""The reference's sparse attention against its formulas, and the checks that every fast backend passes."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import EXACT, PAGE_SIZE, Heads, Paging
from moonlet.kernels.reference import Reference

REFERENCE = Reference(EXACT)
WIDTH = 20
ROTARY = 8


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def index_cache(pages, group_size, dtype=torch.float32):
    """What no token has written is NaN, as it may be in a real cache."""
    room = torch.full((pages, PAGE_SIZE * IndexCache.token_width(group_size, WIDTH, ROTARY)), torch.nan, dtype=dtype)
    return IndexCache.within(room, PAGE_SIZE, group_size, WIDTH, ROTARY)


def paging_of(spans, table):
    """Each sequence computes a span of its tokens."""
    places = [(own, place) for own, span in zip(table.tolist(), spans, strict=True) for place in span]
    slots = [own[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE for own, place in places]
    starts = [0, *accumulate(map(len, spans))]
    return Paging(integers(slots), integers([place + 1 for _, place in places]), integers(starts), table)


def check_store_index_keys(ops, group_size=4, dtype=torch.float32):
    """The steps cut groups apart, and the second one's last three tokens are a draft that is rejected."""
    torch.manual_seed(0)
    table = integers([[1, 0]])
    raw_keys = torch.randn(32, WIDTH + 3)[:, :WIDTH]
    cos_sin = torch.randn(32, ROTARY)
    gain = torch.randn(WIDTH)
    cache = index_cache(2, group_size, dtype)
    for start, stop, rejected in (0, 1, 0), (1, 17, 3), (14, 15, 0), (15, 32, 0):
        wrong = (torch.arange(start, stop) >= stop - rejected)[:, None]
        slots = paging_of([range(start, stop)], table).slots
        ops.store_index_keys(cache, raw_keys[start:stop] + wrong, slots, cos_sin[start:stop] + wrong, gain, 1e-5)

    wanted = F.rms_norm(raw_keys.view(-1, group_size, WIDTH).mean(1), [WIDTH], gain, 1e-5)[:, None]
    REFERENCE.rope(wanted[..., :ROTARY], cos_sin[::group_size], adjacent=False)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(cache.keys[table[0]].flatten(0, 1).float(), wanted[:, 0], rtol=0, atol=tolerance)


def check_select_groups(ops, spans, count=5, heads=4, group_size=4, dtype=torch.float32):
    """Small integers make every score exact in any order of summing, and make many of them equal."""
    torch.manual_seed(0)
    columns = -(-max(span.stop for span in spans) // PAGE_SIZE) + 1
    table = torch.randperm(len(spans) * columns).view(len(spans), columns).int()
    cache = index_cache(table.numel(), group_size, dtype)
    for pages, span in zip(table, spans, strict=True):
        groups = torch.arange(span.stop // group_size)
        in_page = PAGE_SIZE // group_size
        cache.keys[pages[groups // in_page], groups % in_page] = torch.randint(-1, 2, (len(groups), WIDTH)).to(dtype)
    paging = paging_of(spans, table)
    q = torch.randint(-1, 2, (len(paging.lengths), heads, WIDTH)).float()
    got = ops.select_groups(q, cache, paging, count)
    wanted = REFERENCE.select_groups(q, cache, paging, count)
    assert got.lengths.tolist() == wanted.lengths.tolist() and got.groups.tolist() == wanted.groups.tolist()


def check_sparse_attention(ops, group_size=4, count=9, tolerance=1e-5):
    """Each row is held against dense attention over copies of its keys. The last two rows have whole pages."""
    torch.manual_seed(0)
    num_groups = 2 * count + 16
    keys, values = torch.randn(2, num_groups * group_size, 2, 32)
    cache = ops.new_cache(PagedSpec(2, 32, 32), -(-len(keys) // PAGE_SIZE))
    ops.store(cache, Heads(keys.clone(), values), integers(range(len(keys))))
    groups = torch.stack([torch.randperm(num_groups)[: count + 1] for _ in range(5)]).int()
    groups[3:] = torch.arange(8, 9 + count)
    budget = count * group_size
    lengths = [budget + group_size - 1, budget, 1, budget + 1, 5]
    q = torch.randn(5, 6, 32)
    got = ops.sparse_attention(q, cache, Selection(groups, integers(lengths)), group_size, 0.2)
    for row, length in enumerate(lengths):
        slots = (groups[row, :, None] * group_size + torch.arange(group_size)).flatten()[:length]
        wanted = REFERENCE.attention(q[row, None], keys[slots], values[slots], integers([0]), integers([length]), 0.2)
        torch.testing.assert_close(got[row].float(), wanted[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize("group_size", [2, 4, 16])
def test_a_group_has_the_key_of_its_accepted_tokens(group_size):
    check_store_index_keys(REFERENCE, group_size)


def test_a_token_gets_the_best_groups_in_order_the_earlier_of_equal_ones_and_its_unfinished_group():
    cache = index_cache(3, 4)
    scores = torch.tensor([1.0, -9, 5, 1, 7, 0, 1, 3])
    cache.keys[[2, 0]] = F.pad(scores[:, None], (0, WIDTH - 1)).view(2, 4, WIDTH)
    q = F.pad(torch.ones(4, 1, 1), (0, WIDTH - 1))
    table = integers([[2, 0, 1]] * 4)
    paging = paging_of([range(length - 1, length) for length in (3, 16, 32, 34)], table)
    groups, lengths = REFERENCE.select_groups(q, cache, paging, 4)
    # The sequence's groups 0 to 3 are the cache's 8 to 11, its 4 to 7 are 0 to 3, and its 8 is 4.
    assert groups.tolist() == [[8] * 5, [8, 9, 10, 11, 11], [8, 10, 0, 3, 3], [8, 10, 0, 3, 4]]
    assert lengths.tolist() == [3, 16, 16, 18]


def test_sparse_attention_is_dense_attention_over_the_selected_keys():
    check_sparse_attention(REFERENCE)
