from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.formats import INT4, INT5, INT8, WeightFormat, for_rounded_activations
from moonlet.kernels.interface import EXACT, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

REFERENCE = Reference(EXACT)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FORMATS = [*FLOATS, 8, 4]


def matrix(rows, inputs, format, scale_type=torch.bfloat16):
    """Quantized ones use their whole range, -128 and -8 included."""
    if format in FLOATS:
        return Matrix.of((torch.randn(rows, inputs) / inputs**0.5).to(format))
    values = torch.randint(0, 256, (rows, inputs * format // 8), dtype=torch.uint8)
    scales = (torch.randn(rows, inputs // 32) / 2 ** (format - 1) / inputs**0.5).to(scale_type)
    return Matrix.of(values.view(torch.int8) if format == 8 else values, scales)


def both(ops, matrices, gated=False):
    return [(backend, backend.pack(matrices, len(matrices), gated)) for backend in (ops, REFERENCE)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 17, 64, 203])
def test_linear_on_every_tile_size(native, format, rows):
    bias = torch.randn(rows)
    weights = both(native(), [matrix(rows, 96, format)])
    x = torch.randn(401, 101)[:, 3:99]
    (ops, weight), (_, plain) = weights
    wanted = REFERENCE.linear(x, plain, bias)
    for tokens in [*range(1, 14), 192, 193, 401]:
        assert torch.allclose(ops.linear(x[:tokens], weight, bias), wanted[:tokens], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("format", FLOATS)
@pytest.mark.parametrize("inputs", [1, 7, 588, 4305])
def test_linear_takes_any_input_width(native, format, inputs):
    x = torch.randn(50, inputs)
    assert_close(*(ops.linear(x, w) for ops, w in both(native(), [matrix(37, inputs, format)])), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("scale_type", FLOATS)
def test_integer_products_err_by_no_more_than_rounding_the_activations(native, bits, scale_type):
    ops = native(exact=False)
    weights = matrix(75, 160, bits, scale_type)
    weight = ops.pack([weights], 1)
    x = torch.randn(200, 160)
    wanted = x @ weights.float().T
    # Half a step for each input. A step is 1/127 of the block's peak, or for int8 of at most twice that.
    steps = x.unflatten(1, (-1, 32)).abs().amax(-1).repeat_interleave(32, 1) / 127 * (bits // 4)
    bounds = steps / 2 @ weights.float().abs().T + 1e-5
    for tokens in 1, 2, 3, 4, 5, 6, 7, 39, 40, 200:
        errors = ops.linear(x[:tokens], weight) - wanted[:tokens]
        assert (errors.abs() <= bounds[:tokens]).all()
        assert errors.norm() < 0.015 * wanted[:tokens].norm()


@pytest.mark.parametrize(("bits", "byte"), [(8, 127), (8, -128), (4, 255), (4, 0)])
@pytest.mark.parametrize("pattern", [[1, 1], [-1, -1], [1, -1], [1, 0]])
def test_integer_sums_do_not_overflow_at_the_extremes(native, bits, byte, pattern):
    values = torch.full((3, 8 * bits), byte, dtype=torch.int8 if bits == 8 else torch.uint8)
    x = torch.tensor([pattern * 32], dtype=torch.float32)
    weights = both(native(exact=False), [Matrix.of(values, torch.ones(3, 2))])
    assert_close(*(ops.linear(x, weight) for ops, weight in weights), atol=1e-3, rtol=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_and_zero_activations_survive_rounding(native, format):
    ops, x = native(exact=False), torch.zeros(3, 64)
    x[1:, 40] = torch.tensor([torch.nan, torch.inf])
    y = ops.linear(x, ops.pack([matrix(5, 64, format)], 1))
    assert (y[0] == 0).all() and y[1].isnan().all() and not y[2].isfinite().any()


@pytest.mark.parametrize("format", FLOATS[1:])
@pytest.mark.parametrize("inputs", [1, 7, 16, 255, 256, 257, 588, 4305])
def test_16_bit_products_are_as_close_as_float16_arithmetic(native, format, inputs):
    """Two roundings of 1/7094 of the root mean square each, which is what uniform errors within 1/4096 give."""
    weights = both(native(exact=False), [matrix(75, inputs, format)])
    for tokens in *range(1, 8), 100:
        x = torch.randn(tokens, inputs) * torch.logspace(-8, 8, tokens)[:, None]
        got, wanted = (ops.linear(x, weight) for ops, weight in weights)
        assert ((got - wanted).norm(dim=1) < 3e-4 * wanted.norm(dim=1)).all()


def test_an_exact_matrix_is_never_rounded(native):
    x, weights = (
        torch.randn(7, 96),
        both(
            native(exact=False),
            [Matrix(WeightFormat.floats(torch.bfloat16, exact=True), torch.randn(40, 96).bfloat16())],
        ),
    )
    assert_close(*(ops.linear(x, weight) for ops, weight in weights))


@pytest.mark.parametrize("pattern", [[1.0] * 256, [1.0, -1.0] * 128, [-1.0] + [0.0] * 255, [0.0] * 254 + [1.0, 1.0]])
def test_16_bit_sums_do_not_overflow_when_the_rows_are_parallel(native, pattern):
    ops, rows = native(exact=False), torch.tensor([pattern * 2, [-x for x in pattern * 2]])
    assert_close(ops.linear(rows, ops.pack([Matrix.of(rows.half())], 1)), rows @ rows.T, atol=0, rtol=5e-4)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_hadamard_transform_keeps_the_product_and_spares_the_neighbours_of_an_outlier(native, bits):
    ops, weights, x = native(exact=False), torch.randn(40, 96), torch.randn(50, 96)
    x[:, 5::32] = 100

    def rounding_error(matrix):
        assert (matrix.float() - weights).norm() < 1.6 / 2**bits * weights.norm()
        return (ops.linear(x, ops.pack([matrix], 1)) - x @ matrix.float().T).norm()

    # The peak falls from 100 to 100 / sqrt(32), plus the others' share; int8 limits sums of two.
    assert rounding_error(ops.quantize(weights, WeightFormat(bits, hadamard=True))) < 0.5 * rounding_error(
        ops.quantize(weights, WeightFormat(bits))
    )


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_gives_the_same_bits_among_any_number(native, format):
    ops, x = native(exact=False), torch.randn(200, 288)
    weight = ops.pack([matrix(70, 288, format)], 1)
    together = ops.linear(x, weight)
    for tokens in 1, 5, 6, 39, 40:
        assert torch.equal(ops.linear(x[:tokens], weight), together[:tokens])


@pytest.mark.parametrize(("rows", "runs", "best"), [(330, 2, [1, 5]), (320, 3, [0, 1, 3]), (70, 4, [0, 1])])
def test_refining_replaces_the_best_runs_and_nothing_else(native, rows, runs, best):
    weights, x, estimates = matrix(rows, 64, 8), torch.randn(2, 64), torch.full((2, rows + 3), -9.0)
    estimates[0, [64 * run + 2 for run in best]] = -5  # in the other row all tie, and the first win
    wanted = estimates.clone()
    for row, chosen in enumerate([best, range(runs)]):
        for run in chosen:
            wanted[row, :rows][64 * run : 64 * run + 64] = 0.5 * (weights.float() @ x[row])[64 * run : 64 * run + 64]
    for ops, weight in both(native(), [weights]):
        ops.refine(x, weight, (out := estimates.clone())[:, :rows], runs, 0.5)
        assert_close(out, wanted)


def test_refining_keeps_nan(native):
    ops, out = native(exact=False), torch.full((1, 500), torch.nan)
    ops.refine(torch.full((1, 32), torch.nan), ops.pack([matrix(500, 32, 8)], 1), out, 3)
    assert out.isnan().all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_over_their_whole_range(native, activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, -100, -88, 88, 100, 1e4])])[:, None]
    weights = both(native(), [Matrix.of(torch.ones(1, 1))])
    assert_close(*(ops.linear(x, weight, None, activation) for ops, weight in weights), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_linear_by_head_adds_into_a_view_and_touches_nothing_else(native, format):
    x, before = torch.randn(9, 3, 70)[..., :64], torch.randn(9, 3, 30)
    results = []
    for ops, weight in both(native(), [matrix(21, 64, format) for _ in range(4)]):
        results.append(before.clone())
        ops.linear(x, weight, scale=0.3, out=results[-1][..., 2:23], accumulate=True, first=1)
    assert_close(*results)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [1, 23, 96])
def test_gated_linear(native, format, width):
    x = torch.randn(8, 64)
    assert_close(*(ops.linear(x, weight) for ops, weight in both(native(), [matrix(2 * width, 64, format)], True)))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("format", "tokens", "count", "top_k"),
    [
        *((format, *sizes) for format in FORMATS for sizes in [(1, 7, 3), (33, 5, 5)]),
        (4, 5, 40, 2),  # how choices are grouped does not depend on the format
        (4, 450, 3, 2),
        (torch.bfloat16, 450, 3, 2),
    ],
)
def test_experts(native, format, exact, tokens, count, top_k, first=0, others=0):
    hidden, width = (70, 27) if format in FLOATS else (96, 160)
    gate_up, down = ([matrix(*shape, format) for _ in range(count)] for shape in [(2 * width, hidden), (hidden, width)])
    x, before = torch.randn(2, tokens, hidden)
    choice = REFERENCE.route(torch.randn(tokens, count + others), Routing(top_k))

    def added(ops):
        out = before.clone()
        ops.experts(x, ops.pack(gate_up, count, gated=True), ops.pack(down, count), *choice, out, first)
        return out - before

    got, wanted = added(native(exact)), added(REFERENCE)
    assert (got - wanted).norm() < (1e-5 if exact else 1e-3 if format in FLOATS else 0.03) * wanted.norm()


@pytest.mark.parametrize("tokens", [3, 40])
def test_other_ranks_experts_are_skipped(native, tokens):
    test_experts(native, 4, True, tokens, 4, 3, first=2, others=5)


def test_a_rank_may_have_none_of_the_chosen_experts(native):
    ops, out = native(exact=False), torch.ones(1, 32)
    gate_up, down = ops.pack([matrix(64, 32, 4)], 1, gated=True), ops.pack([matrix(32, 32, 4)], 1)
    ops.experts(torch.randn(1, 32), gate_up, down, torch.tensor([[0, 2]]).int(), torch.ones(1, 2), out, first=1)
    assert (out == 1).all()


@pytest.mark.parametrize("format", FORMATS)
def test_a_tokens_experts_give_the_same_bits_in_any_batch(native, format):
    gate_up, down = [matrix(128, 96, format) for _ in range(5)], [matrix(96, 64, format) for _ in range(5)]
    x, (chosen, weights) = torch.randn(41, 96), REFERENCE.route(torch.randn(41, 5), Routing(3))

    def run(ops, rows):
        out = torch.zeros_like(x[rows])
        ops.experts(x[rows], ops.pack(gate_up, 5, gated=True), ops.pack(down, 5), chosen[rows], weights[rows], out)
        return out

    together = run(native(exact=False), slice(None))
    for rows in slice(0, 1), slice(7, 10), slice(20, 41):
        assert torch.equal(run(native(exact=False, threads=1), rows), together[rows])


@pytest.mark.parametrize(
    "routing",
    [
        Routing(1),
        Routing(8, normalize=False, scale=0.22),
        Routing(6, sigmoid=True, scale=2.446),
        Routing(4, sigmoid=True, groups=5, top_groups=2),
    ],
)
def test_route(native, routing):
    logits, bias = torch.randn(23, 35) * 2, torch.randn(35) * 0.3 if routing.sigmoid else None
    assert_close(native().route(logits, routing, bias), REFERENCE.route(logits, routing, bias))


def test_route_gives_valid_experts_for_nan(native):
    chosen, _ = native().route(torch.full((1, 12), torch.nan), Routing(3, sigmoid=True, groups=4, top_groups=2))
    assert len(set(chosen[0].tolist()) & set(range(12))) == 3


@pytest.mark.parametrize("format", [INT8, INT5, INT4, *map(for_rounded_activations, (INT5, INT4))])
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize(native, format, dtype):
    weights = (torch.randn(37, 96) * torch.logspace(-3, 2, 37)[:, None]).to(dtype)
    weights[5, :32] = 0
    weights[6] = 0
    got, wanted = native().quantize(weights, format), REFERENCE.quantize(weights, format)
    assert got.format == format and not got.float()[5, :32].any() and not got.float()[6].any()
    # Near ties in the search or the rounding may fall either way.
    assert (got.values == wanted.values).float().mean() > 0.97
    errors = [(each.float() - weights).norm(dim=1) for each in (got, wanted)]
    assert_close(*errors, rtol=0.03, atol=0)


@pytest.mark.parametrize("format", [INT5, INT4])
def test_int8_scales_lose_no_more_than_float_ones(format):
    """The groups of a row differ in size up to fourfold, so the smallest scales are near 32 and err by 1/64 at most."""
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(64, 1024, generator=random) * torch.linspace(1, 4, 32).repeat_interleave(32)
    formats = for_rounded_activations(format), replace(format, hadamard=True)
    errors = [(REFERENCE.quantize(weights, each).float() - weights).norm() for each in formats]
    assert errors[0] < 1.02 * errors[1]


def test_searching_the_scale_beats_taking_it_from_the_peak():
    groups = torch.randn(1000, 32, generator=torch.Generator().manual_seed(0))
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).round().clamp(-8, 7) * step
    assert (REFERENCE.quantize(groups, WeightFormat(4)).float() - groups).norm() < 0.99 * (plain - groups).norm()


def test_int4_words_hold_the_lowest_nibble_first_offset_by_eight():
    words = torch.tensor([[0xF0A98765] * 4], dtype=torch.uint32)
    assert Matrix.of(words.view(torch.uint8), torch.ones(1, 1)).float()[0, :8].tolist() == [-3, -2, -1, 0, 1, 2, -8, 7]
