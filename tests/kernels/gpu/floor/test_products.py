import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from fixtures.low_rank import check_addends
from fixtures.real_card import DEVICE
from moonlet.kernels.gpu.arrangement import arrange
from moonlet.kernels.gpu.floor import products
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU, EXACT
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import BFLOAT, HALF, close
from tests.kernels.gpu.test_experts import check


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_unpacked_from_every_cards_layout(name):
    matrices = [random_matrix(FORMATS[name], 48, 512) for _ in range(3)]
    unpacker = Floor(EXACT, DEVICE).products.unpacker
    picked = torch.tensor([2, 0], device=DEVICE)
    wanted = torch.stack([matrices[2].float(), matrices[0].float()])[:, 5:40]
    for pairs in 1, 2, 4:
        tile = unpacker.tile(arrange(DEVICE, matrices, 3, False, pairs), picked, slice(5, 40), torch.float32)
        close(tile.cpu(), wanted, EXACT)


@pytest.mark.parametrize("name", ["q4_k", "desc_act", "nvfp4"])
def test_a_quantized_embedding(name):
    ops = Floor(BFLOAT, DEVICE)
    matrix = random_matrix(FORMATS[name], 32, 256)
    out = torch.ones(4, 256, device=DEVICE)
    ops.embed(ops.pack([matrix], 1), torch.tensor([7, 36, 4, 37], device=DEVICE).int(), 2.0, out, first=5)
    close(out[:2].cpu(), 2 * matrix.float()[[2, 31]], EXACT)
    assert not out[2:].any()


@pytest.mark.parametrize("precision", [EXACT, BFLOAT])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["q5_1", "floats"])
def test_linear_by_head_and_a_few_rows_at_a_time(name, gated, precision, monkeypatch):
    monkeypatch.setattr(products, "TILE_ELEMENTS", 2 * 20 * 64)
    matrices = [
        random_matrix(FORMATS[name], 48, 64) if name in FORMATS else Matrix.of(torch.randn(48, 64).half())
        for _ in range(3)
    ]
    x = torch.randn(5, 2, 64) / 8
    bias = None if gated else torch.randn(48)
    before = torch.randn(5, 2, 24 if gated else 48) / 4

    def results(ops):
        weight = ops.pack(matrices, 3, gated)
        own_bias = None if bias is None else bias.to(ops.device)
        rows = x.to(ops.device, ops.dtype)
        total = before.to(ops.device, copy=True)
        ops.linear(rows, weight, own_bias, "gelu_tanh", scale=0.7, out=total, accumulate=True, first=1)
        return torch.cat((total[:, 0], total[:, 1], ops.linear(rows[:, 0], weight, own_bias, scale=2))).cpu()

    close(results(Floor(precision, DEVICE)), results(Reference(EXACT)), precision)


@pytest.mark.parametrize("clamped", [False, True])
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 7, 2), (45, 5, 3), (700, 2, 2)])
@pytest.mark.parametrize("form", ["grouped", "blocks of floats", "blocks of codes"])
def test_experts_of_one_rank(form, tokens, count, top_k, clamped, monkeypatch):
    monkeypatch.setattr(products, "TILE_ELEMENTS", 3 * 64 * 64)
    ops = Floor(BFLOAT, DEVICE)
    ops.products.has_grouped_product &= form == "grouped"
    formats = ("q4_0", "mxfp4") if form == "blocks of codes" else (torch.bfloat16, torch.bfloat16)
    check(ops, tokens, count, top_k, formats, first=1, others=2, clamped=clamped)


@pytest.mark.parametrize("format", ["q8_0", torch.float16])
def test_a_step_that_chooses_none_of_a_ranks_experts_adds_nothing(format):
    ops = Floor(HALF, DEVICE)
    matrices = [
        random_matrix(FORMATS[format], rows, 32) if format in FORMATS else Matrix.of(torch.randn(rows, 32).half())
        for rows in (64, 32)
    ]
    out = torch.ones(3, 32, device=DEVICE)
    chosen = torch.tensor([[0, 9]] * 3, device=DEVICE).int()
    stacks = ops.pack(matrices[:1], 1, gated=True), ops.pack(matrices[1:], 1)
    ops.experts(out.clone(), *stacks, chosen, chosen.float(), out, first=4)
    assert out.unique().tolist() == [1]


@pytest.mark.parametrize("grouped", [False, True])
def test_what_adapters_add(grouped, monkeypatch):
    """The widths of this check do not suit torch's grouped product, so a loop stands in for that."""

    def loop(x, weight, stops):
        experts = torch.searchsorted(stops, torch.arange(len(x)), right=True).clamp(max=len(stops) - 1)
        return torch.einsum("ti,toi->to", x, weight.values[experts])

    monkeypatch.setattr(products, "_grouped", loop)
    monkeypatch.setattr(products.Products, "_suits_grouped_product", lambda *args: grouped)
    check_addends(Floor(EXACT, CPU), 9)
