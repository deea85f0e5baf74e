import pytest
import torch
from safetensors.torch import save_file

from fixtures.copies import (
    FORMATS,
    assert_alike,
    gptq,
    quantized,
    resaved,
    source_of,
    tensors_of,
)
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from moonlet import LLM
from moonlet.config.engine import EngineConfig
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT4
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.kernels.reference import Reference
from moonlet.models.family import Wanted
from moonlet.models.registry import family_of
from moonlet.weights.files import Files
from moonlet.weights.loader import Loader, Part
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import Policy
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers.registry import readers_for
from moonlet.weights.source import FileSource
from moonlet.weights.sources.safetensors import read_headers

# One of each kind of `WeightFormat`.
KINDS = [
    *("gptq", "gptq desc_act", "gptq 2 bits", "gptq 3 bits", "gptq 8 bits", "awq 64"),
    *("pack channel", "bytes w8a8", "bytes deepseek", "fp4 modelopt", "fp4 quark"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_every_rank_holds_exactly_the_copys_weights(name, kimi_vl, tmp_path):
    """Ranks cut through groups, and latent attention transposes a matrix."""
    copy, twin = quantized(kimi_vl, tmp_path, FORMATS[name])
    assert_alike(copy, twin, 3)


def test_parts_of_one_stack_may_differ_in_format(kimi_vl, tmp_path):
    some = [gptq(desc_act=True), None, FORMATS["gptq 8 bits"], FORMATS["awq"], FORMATS["pack channel"]]
    copy, twin = quantized(kimi_vl, tmp_path, some[0], lambda name: some[sum(name.encode()) % len(some)])
    assert_alike(copy, twin, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_copy_answers_as_its_weights_do(name, kimi_vl, tmp_path):
    def scores(folder, **settings):
        with LLM(folder, language_model_only=True, **settings) as llm:
            reply = chat_reply(llm, "The quick brown fox jumps over the lazy dog.", greedy(1, prompt_logprobs=0))
        return torch.tensor([each.value for each in reply.prompt_logprobs[1:]])

    copy, twin = quantized(kimi_vl, tmp_path, FORMATS[name])
    wanted = scores(twin, dtype="float32")
    torch.testing.assert_close(scores(copy, dtype="float32"), wanted, atol=1e-3, rtol=0)
    assert (scores(copy) - wanted).abs().median() < 0.05  # activations are int8, and may sway a router


@pytest.mark.parametrize("name", [name for name in FORMATS if "desc_act" not in name and "int5" not in name])
def test_a_matrix_takes_about_its_size_on_disk(name, tmp_path):
    tensors, _ = FORMATS[name].quantize(torch.randn(64, 512))
    source, pieces = source_of(tmp_path, {f"m.{k}": t for k, t in tensors.items()}, FORMATS[name].config), []
    Loader(source, Policy(), {"cpu": Reference(CPU_DEFAULT)}, surveying=True, report=pieces.append).pack(
        [Part("m", (64, 512))]
    )
    assert pieces[0].nbytes <= 1.12 * sum(tensor.nbytes for tensor in tensors.values())
    assert not pieces[0].widened_from


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_nothing_that_is_served_depends_on_the_files(kernels, llama, tmp_path):
    folder = resaved(llama, tmp_path, {name: tensor.float() for name, tensor in tensors_of(llama).items()})
    shard = folder / "model.safetensors"
    with LLM(folder, dtype="float32", kernels=kernels, enable_prefix_caching=False) as llm:
        before = chat_reply(llm, "Hello", greedy()).logprobs
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))
        assert chat_reply(llm, "Hello", greedy()).logprobs == before


def test_int4_leaves_routers_and_norms_alone_and_keeps_the_head_at_int8(granite):
    checkpoint = open_checkpoint(EngineConfig.from_flags(model=str(granite)))
    load = Loader(
        checkpoint.source(),
        Policy(quantization=INT4),
        {"cpu": Reference(CPU_DEFAULT)},
    )
    decoder = family_of(checkpoint).network(checkpoint, load, Wanted()).decoder
    block = decoder.blocks[0]
    weights = [
        block.attention.project.products[0][0].weight,
        block.mlp.experts.gate_up,
        block.mlp.experts.down,
        block.mlp.router.weight,
        decoder.head.weight,
    ]
    assert [weight.format.bits for weight in weights] == [5, 4, 4, 16, 8]
    assert block.around_mlp.before.weight.dtype == torch.float32


@pytest.mark.parametrize("order", ["packed plain", "plain packed"])
def test_a_partly_quantized_stack_can_be_quantized_whole(tmp_path, order):
    weights, x = torch.randn(32, 64), torch.randn(3, 2, 64)
    packed = Reference(CPU_DEFAULT).quantize(weights, INT4)
    tensors = {"packed.weight_packed": packed.values.view(torch.int32), "packed.weight_scale": packed.scales.half()}
    save_file(tensors | {"plain.weight": weights, "packed.weight_shape": torch.tensor([32, 64])}, tmp_path / "shard")
    ops = choose_backend("auto", CPU_DEFAULT, CPU, 2)
    source = FileSource(read_headers(Files("", tmp_path), ["shard"]), *readers_for(Scheme()))
    load = Loader(source, Policy(quantization=INT4), {"cpu": ops})
    got = ops.linear(x, load.pack(*([Part(name, (32, 64))] for name in order.split())))
    assert (got - x @ weights.T).norm() < 0.15 * got.norm()  # two roundings to four bits, of about 0.08 each


@pytest.mark.parametrize("name", ["bytes deepseek", "gptq 8 bits"])
def test_a_wider_stored_format_is_quantized_again(name, tmp_path):
    tensors, exact = FORMATS[name].quantize(torch.randn(128, 256) * 0.05)
    source = source_of(tmp_path, {f"m.{key}": tensor for key, tensor in tensors.items()}, FORMATS[name].config)
    ops, x = Reference(CPU_DEFAULT), torch.randn(8, 128)
    part = Part("m", (128, 256), inputs=slice(128, 256))
    weight = Loader(source, Policy(quantization=INT4), {"cpu": ops}).pack([part])
    wanted = x @ exact[:, 128:].T
    # Rounding normal weights to 16 levels errs by about a tenth of their size.
    assert weight.format.bits == 4 and 0.05 < (ops.linear(x, weight) - wanted).norm() / wanted.norm() < 0.12
