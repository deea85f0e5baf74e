from itertools import accumulate, takewhile

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import EXACT, PAGE_SIZE, Heads, Paging
from moonlet.kernels.reference import Reference


def indices(values):
    return torch.tensor(list(values), dtype=torch.int32)


def attend(ops, shape, queries, keys, values):
    """Each sequence's queries are its last tokens. Pages are scattered, and unused slots hold NaN."""
    count = sum(len(k) // PAGE_SIZE + 2 for k in keys)
    cache = ops.new_cache(shape, count)
    nothing = torch.full((count * PAGE_SIZE, shape.heads, shape.key_width), torch.nan)
    ops.store(
        cache, Heads(nothing, None if shape.latent else nothing[..., : shape.value_width]), indices(range(len(nothing)))
    )

    free = torch.randperm(count, generator=torch.Generator().manual_seed(1)).tolist()
    table, lengths = torch.zeros(len(keys), count, dtype=torch.int32), []
    for row, q, k, v in zip(table, queries, keys, values, strict=True):
        pages = [free.pop() for _ in range(0, len(k), PAGE_SIZE)]
        row[: len(pages)] = indices(pages)
        slots = indices(pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(len(k)))
        ops.store(cache, Heads(k, None if shape.latent else v), slots)
        lengths += range(len(k) - len(q) + 1, len(k) + 1)
    decoding = len(list(takewhile(lambda q: len(q) == 1, queries)))
    paging = Paging(slots, indices(lengths), indices([0, *accumulate(map(len, queries))]), table, decoding)
    return ops.paged_attention(torch.cat(queries), cache, paging, 0.2)


def sequences(shape, heads, sizes):
    queries = [torch.randn(new, heads, shape.key_width) for new, _ in sizes]
    keys = [torch.randn(total, shape.heads, shape.key_width) for _, total in sizes]
    return queries, keys, [torch.randn(total, shape.heads, shape.value_width) for _, total in sizes]


SHAPES = [
    (PagedSpec(3, 64, 64), 9),
    (PagedSpec(2, 72, 72), 2),
    (PagedSpec(1, 10, 6), 5),
    (PagedSpec(1, 576, 512, latent=True), 16),
    (PagedSpec(1, 27, 21, latent=True), 3),
    (PagedSpec(1, 256, 256), 2),
    (PagedSpec(1, 257, 128), 2),
]


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("sizes", [[(1, 1)], [(1, 64), (1, 65), (1, 16), (1, 17)], [(70, 70), (1, 200), (33, 129)]])
def test_paged_attention(native, shape, heads, exact, sizes):
    data = sequences(shape, heads, sizes)
    ops = native(exact)
    got = attend(ops, shape, *data)
    if ops.new_cache(shape, 1).keys.dtype == torch.int16:
        wanted = attend(Reference(EXACT), shape, *data)
        assert ((got - wanted).norm(dim=2) < 2e-3 * wanted.norm(dim=2)).all()  # a rounding to bfloat16 is up to 4e-3
    else:
        assert_close(got, attend(Reference(ops.precision), shape, *data), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(("shape", "heads"), SHAPES[::4])
@pytest.mark.parametrize("exact", [True, False])
def test_contexts_of_several_splits(native, shape, heads, exact):
    """A split has 512 keys. Those of up to 8 tokens go to different threads, and a longer chunk merges as it goes."""
    test_paged_attention(native, shape, heads, exact, [(1, 512), (1, 513), (8, 1027), (9, 1027), (1, 3)])


@pytest.mark.parametrize(("shape", "heads"), SHAPES[::4])
def test_splits_give_the_same_bits_whoever_merges_them(native, shape, heads):
    [q], [k], [v] = sequences(shape, heads, [(530, 1030)])
    whole = attend(native(exact=False), shape, [q], [k], [v])
    for start, stop, threads in (11, 12, 1), (12, 13, 2), (8, 16, 3), (520, 529, 2), (529, 530, 5):
        piece = attend(
            native(exact=False, threads=threads), shape, [q[start:stop]], [k[: 500 + stop]], [v[: 500 + stop]]
        )
        assert torch.equal(piece, whole[start:stop])


@pytest.mark.parametrize("size", [1e-12, 1.0, 6e4])
def test_equal_weights_on_equal_values_do_not_overflow(native, size):
    q, v = torch.zeros(200, 1, 64), torch.tensor([size, -size] * 32).expand(200, 1, 64).contiguous()
    assert_close(
        native(exact=False).attention(q, q, v, indices([0] * 200), indices([200] * 200), 1.0), v, atol=0, rtol=1e-4
    )


@pytest.mark.parametrize("spoiled", [1, 2])
def test_a_key_or_value_that_is_not_finite_spoils_the_queries_that_see_it(native, spoiled):
    data = sequences(shape := SHAPES[0][0], 3, [(1, 70)])
    data[spoiled][0][66, 1, 9] = torch.nan
    assert attend(native(exact=False), shape, *data)[0].isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
def test_a_query_gives_the_same_bits_however_the_prompt_is_cut(native, shape, heads):
    [q], [k], [v] = sequences(shape, heads, [(150, 150)])
    whole = attend(native(exact=False), shape, [q], [k], [v])
    for start, stop in (0, 1), (63, 64), (64, 65), (30, 77), (149, 150):
        piece = attend(native(exact=False, threads=1), shape, [q[start:stop]], [k[:stop]], [v[:stop]])
        assert torch.equal(piece, whole[start:stop])


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
def test_an_8_bit_cache(native, shape, heads):
    ops = native(exact=False, cache=torch.float8_e4m3fn)
    data, cache = sequences(shape, heads, [(1, 530), (20, 70)]), ops.new_cache(shape, 1)
    got = attend(ops, shape, *data)
    assert cache.keys.itemsize == 1
    if cache.scales is None:
        assert_close(got, attend(Reference(ops.precision), shape, *data), atol=3e-5, rtol=1e-4)
    else:  # each head of each token is rounded to 127ths of its peak
        steps = [[x.abs().amax(2, keepdim=True) / 127 for x in some] for some in data[1:]]
        rounded = [
            [(x / s).round() * s for x, s in zip(*pair, strict=True)] for pair in zip(data[1:], steps, strict=True)
        ]
        wanted = attend(Reference(EXACT), shape, data[0], *rounded)
        assert ((got - wanted).norm(dim=2) < 4e-3 * wanted.norm(dim=2)).all()
    assert torch.equal(attend(ops, shape, [data[0][1][-1:]], data[1][1:], data[2][1:]), got[-1:])


def test_the_e4m3_cache_rounds_ties_to_even_and_saturates(native):
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (levels[1:] + levels[:-1]) / 2
    keys = torch.cat([levels, -ties, ties * 1.001, ties * 0.999, torch.tensor([470, -1e9, torch.inf])])[None, None]
    ops = native(exact=False, cache=torch.float8_e4m3fn)
    ops.store(cache := ops.new_cache(PagedSpec(1, keys.numel(), 8, latent=True), 1), Heads(keys), indices([0]))
    assert torch.equal(ops.cached_keys(cache, indices([0]), 1), keys.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_the_float16_cache_rounds_and_saturates_as_the_reference_does(native):
    v = torch.tensor([0, 3e-8, 6e-8, 1e-6, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, -2.7, 65504, 1e9, -1e9])[None, None]
    data = [torch.zeros(1, 1, 11)], [v], [v]
    shape = PagedSpec(1, 11, 11, latent=True)
    assert torch.equal(attend(native(exact=False), shape, *data), v.clamp(-65504, 65504).half().float())


@pytest.mark.parametrize(("tokens", "window"), [(1, 1), (63, 63), (200, 200), (250, 104), (130, 7), (600, 90)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_without_a_cache(native, tokens, window, causal):
    q, k, v = torch.randn(tokens, 3, 2, 72).unbind(1)
    at = indices(range(tokens))
    begins = (at - window + 1).clamp(min=0) if causal else at // window * window
    ends = at + 1 if causal else (begins + window).clamp(max=tokens)
    mask = (at >= begins[:, None]) & (at < ends[:, None])
    wanted = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, scale=0.3).transpose(0, 1)
    for ops in native(), Reference(EXACT):
        assert_close(ops.attention(q, k, v, begins, ends, 0.3), wanted, atol=2e-5, rtol=1e-4)
    # When one key dominates, the other 63 of its block each err by 0.29 / 4095 of it, or 5.6e-4 together.
    assert (native(exact=False).attention(q, k, v, begins, ends, 0.3) - wanted).norm() < 1e-3 * wanted.norm()


def test_the_reference_is_the_same_when_it_works_in_pieces(monkeypatch):
    q, k, v = torch.randn(3, 50, 2, 8)
    arguments = q, k, v, indices([0] * 50), indices(range(1, 51)), 0.3
    whole = Reference(EXACT).attention(*arguments)
    monkeypatch.setattr("moonlet.kernels.reference._SCORES_AT_ONCE", 700)
    assert_close(Reference(EXACT).attention(*arguments), whole)


def test_cached_keys_come_back_in_order(native):
    keys, pages = torch.randn(21, 2, 10), indices([3, 1, 0])
    for ops in native(), Reference(EXACT):
        cache = ops.new_cache(PagedSpec(2, 10, 6, latent=True), 4)
        ops.store(cache, Heads(keys), indices([*range(48, 64), *range(16, 21)]))
        assert torch.equal(ops.cached_keys(cache, pages, 21), keys)


@pytest.mark.parametrize("width", [5, 72])
def test_rounded_keys_come_back_too(native, width):
    ops, keys = native(exact=False), torch.randn(21, 2, width)
    ops.store(cache := ops.new_cache(PagedSpec(2, width, width), 2), Heads(keys, keys), indices(range(21)))
    assert_close(ops.cached_keys(cache, indices([0, 1]), 21), keys, atol=2e-4, rtol=5e-4)
