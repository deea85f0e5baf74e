import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moonlet import LLM, LoadError
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT4
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.kernels.reference import Reference
from moonlet.models.family import Wanted
from moonlet.models.registry import family_of
from moonlet.settings import Settings
from moonlet.weights.files import Files
from moonlet.weights.loader import Loader, Part
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import Policy
from moonlet.weights.readers.registry import readers_for
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.source import Stored
from moonlet.weights.sources.safetensors import Entry, read_headers
from tests.support.miniatures import edited


@pytest.fixture
def broken(granite, tmp_path, monkeypatch):
    """A checkpoint to damage. Every fault must be found before any tensor is read."""
    monkeypatch.setattr(Entry, "read", lambda entry: pytest.fail("a tensor was read"))
    return shutil.copytree(granite, tmp_path / "model")


def test_tensors_read_as_the_safetensors_library_reads_them(granite):
    wanted = load_file(granite / "model.safetensors")
    entries = read_headers(Files("", granite), ["model.safetensors"])
    assert entries.keys() == wanted.keys()
    assert all(torch.equal(entries[name].read(), tensor) for name, tensor in wanted.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel, which moonlet does not support; it runs .*Llama"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.* does not explain"),
        ({"intermediate_size": 128}, r"has shape \[6, 320, 96\], but config.json calls for \[6, 256, 96\]"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_a_config_that_does_not_fit_is_one_sentence(broken, granite, changes, message):
    with pytest.raises(LoadError, match=message) as error:
        LLM(edited(granite, broken, **changes))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks model.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: save_file({"model.embed_tokens.weight": torch.zeros(420, 96).int()}, path), "stored as"),
    ],
)
def test_a_damaged_shard_is_named(broken, damage, message):
    damage(broken / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        LLM(broken)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(LoadError, match="neither a folder nor a model"):
        LLM(tmp_path / "no" / "such")


def test_int4_leaves_routers_and_norms_alone_and_keeps_the_head_at_int8(granite):
    checkpoint = open_checkpoint(Settings(model=str(granite)))
    load = Loader(
        checkpoint.source(),
        Policy(quantization=INT4),
        {"cpu": Reference(CPU_DEFAULT)},
    )
    decoder = family_of(checkpoint).network(checkpoint, load, Wanted()).decoder
    block = decoder.blocks[0]
    weights = [
        block.attention.project.products[0][0].weight,
        block.mlp.gate_up,
        block.mlp.down,
        block.mlp.router.weight,
        decoder.head.weight,
    ]
    assert [weight.format.bits for weight in weights] == [4, 4, 4, 16, 8]
    assert block.mlp_norm.weight.dtype == torch.float32


@pytest.mark.parametrize("order", ["packed plain", "plain packed"])
def test_a_partly_quantized_stack_can_be_quantized_whole(tmp_path, order):
    weights, x = torch.randn(32, 64), torch.randn(3, 2, 64)
    packed = Reference(CPU_DEFAULT).quantize(weights, INT4)
    tensors = {"packed.weight_packed": packed.values.view(torch.int32), "packed.weight_scale": packed.scales.half()}
    save_file(tensors | {"plain.weight": weights, "packed.weight_shape": torch.tensor([32, 64])}, tmp_path / "shard")
    ops = choose_backend("auto", CPU_DEFAULT, CPU, 2)
    source = Stored(read_headers(Files("", tmp_path), ["shard"]), *readers_for(Scheme()))
    load = Loader(source, Policy(quantization=INT4), {"cpu": ops})
    got = ops.linear(x, load.pack(*([Part(name, (32, 64))] for name in order.split())))
    assert (got - x @ weights.T).norm() < 0.15 * got.norm()  # two roundings to four bits, of about 0.08 each
