import json
import shutil
from pydoc_data.topics import topics

import pytest
import torch

from fixtures import adapters, copies, families, flash, gguf_files, hybrids, pooling
from fixtures.miniatures import edited
from fixtures.mtp import PlainHead
from moonlet import LLM, SamplingParams
from moonlet.calibration.layers import LayerRunner
from moonlet.calibration.quantize import quantize
from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.main import main
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy

CALIBRATION = topics["assignment"] + topics["compound"]
HELD_OUT = topics["calls"][:500]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(CALIBRATION)
    return path


@pytest.fixture(scope="module")
def calibrated(granite, text, tmp_path_factory):
    return made(granite, tmp_path_factory.mktemp("calibrated") / "int4", text, tokens=2048)


@pytest.fixture(scope="module")
def exact(granite):
    return logprobs(granite, dtype="float32")


def made(model, folder, text, tokens=512, **flags):
    threads = torch.get_num_threads()
    try:
        quantize(EngineConfig.from_flags(model=str(model), threads=1, **flags), folder, [text], tokens)
    finally:
        torch.set_num_threads(threads)
    return folder


def logprobs(model, **flags):
    with LLM(model, threads=1, max_model_len=512, **flags) as llm:
        return logprobs_of(llm)


def logprobs_of(llm):
    [output] = llm.generate(HELD_OUT, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([found[token].logprob for token, found in pairs])


def distance(one, other):
    """It is a median, because a token whose experts change is far off however the weights are rounded."""
    return (one - other).abs().median()


def formats_of(model, **flags):
    spec = ModelSpec.of(EngineConfig.from_flags(model=str(model), **flags))
    needs = spec.survey(spec.source(), Policy.of(spec.settings, gpu=False))
    return needs.bytes_by_format


def test_it_is_closer_to_float32_than_plain_int4_on_other_text(granite, calibrated, exact):
    assert distance(logprobs(calibrated), exact) < 0.9 * distance(logprobs(granite, quantization="int4"), exact)


@pytest.fixture(scope="module")
def stored(calibrated):
    return logprobs(calibrated, dtype="float32")


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel_size": 2}, {"kernels": "torch"}], ids=str)
def test_every_backend_and_layout_serves_the_stored_weights(calibrated, stored, exact, flags):
    assert distance(logprobs(calibrated, **flags), stored) < 0.3 * distance(stored, exact)


def test_a_gpu_holds_int8_unless_it_is_told_to_round_again(calibrated):
    assert formats_of(calibrated, kernels="torch").keys() == {"int8", "16-bit"}
    assert "int4" in formats_of(calibrated, kernels="torch", quantization="int4")


def _fp8_llama(folder):
    folder.mkdir()
    return copies.quantized(families.llama3(folder / "plain"), folder, copies.FORMATS["bytes deepseek"])[0]


@pytest.mark.parametrize("make", [families.glm_flash, families.gpt_oss, hybrids.qwen3_next, flash.shallow, _fp8_llama])
def test_other_families_get_the_formats_of_int4_and_lose_no_more(make, text, tmp_path):
    model = make(tmp_path / "model")
    folder = made(model, tmp_path / "int4", text)
    assert formats_of(folder) == formats_of(model, quantization="int4")
    exact = logprobs(model, dtype="float32")
    assert distance(logprobs(folder), exact) < 1.25 * distance(logprobs(model, quantization="int4"), exact)


def test_an_expert_that_few_tokens_reached_keeps_plain_rounding(granite, text, tmp_path):
    """With three of six experts for each of 128 tokens, some get under 64 tokens and some more."""
    folder = made(granite, tmp_path / "int4", text, tokens=128)
    module = "model.layers.0.block_sparse_moe.output_linear"
    shape = 6, 96, 160
    original, rounded = (ModelSpec.of(EngineConfig.from_flags(model=str(each))).source() for each in (granite, folder))
    with LLM(granite, threads=1, enable_return_routed_experts=True) as llm:
        tokens = llm.get_tokenizer().encode(CALIBRATION)[:128]
        [output] = llm.generate(tokens, SamplingParams(max_tokens=1))
    counts = torch.tensor(output.outputs[0].routed_experts[:, 0]).flatten().bincount()
    assert counts.min() < 64 <= counts.max()

    ops = choose_backend("auto", CPU_DEFAULT, CPU, 1)
    for expert, count in enumerate(counts):
        rows = slice(96 * expert, 96 * (expert + 1))
        stored = rounded.matrix(module, shape).read(rows)
        plain = ops.quantize(original.matrix(module, shape).read(rows).values, stored.format)
        assert torch.equal(stored.float(), plain.float()) == (count < 64)


def test_the_command_needs_no_text_and_its_folder_can_be_shared(smolvlm, hub, tmp_path, monkeypatch, capsys):
    hub.publish("maker/model", smolvlm)
    monkeypatch.chdir(tmp_path)
    assert main(["quantize", "maker/model", "--calibration-tokens", "128", "--threads", "1"]) == 0
    assert "on 128 tokens" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["model-int4"]
    folder = tmp_path / "model-int4"
    for name in "tokenizer.json", "preprocessor_config.json":
        assert (folder / name).read_bytes() == (smolvlm / name).read_bytes()

    hub.publish("me/model-int4", folder)
    assert main(["plan", "me/model-int4"]) == 0
    assert torch.equal(logprobs("me/model-int4"), logprobs(folder))


def test_a_trainer_updates_the_folder_and_its_mtp_head_stays(text, tmp_path):
    trained = families.glm(tmp_path / "trained")
    model = shutil.copytree(trained, tmp_path / "model")
    PlainHead(adapters.base_model(model)).save_as_layer(model)
    with LLM(made(model, tmp_path / "int4", text, tokens=128), threads=1, max_model_len=512) as llm:
        llm.update_weights(trained)
        assert torch.equal(logprobs_of(llm), logprobs(trained, quantization="int4"))


def test_a_model_or_a_text_that_memory_cannot_hold_is_refused(granite, text, tmp_path, monkeypatch):
    """A token takes 96 floats, and in 16 bits 96 inputs and 3 times 160 neurons. That is 1,536 bytes."""
    monkeypatch.setattr("moonlet.calibration.checks.available_memory", lambda: 10**9)
    settings = EngineConfig.from_flags(model=str(granite))
    with pytest.raises(LoadError, match=r"1\.5\d* GB for 1,000,000 tokens.* fewer --calibration-tokens"):
        quantize(settings, tmp_path / "int4", [], 10**6)
    monkeypatch.setattr("moonlet.calibration.checks.available_memory", lambda: 10**5)
    with pytest.raises(LoadError, match=r"for one layer .* is available\.$"):
        made(granite, tmp_path / "int4", text)
    assert not any(tmp_path.iterdir())


def test_a_gguf_file_and_an_embedder_are_refused(llama, text, tmp_path):
    with pytest.raises(LoadError, match="is a GGUF file"):
        made(gguf_files.decoder(llama).write(tmp_path / "model.gguf"), tmp_path / "int4", text)
    pooling.encoder(tmp_path / "embedder")
    with pytest.raises(LoadError, match="pools"):
        made(tmp_path / "embedder", tmp_path / "int4", text)


def test_a_newer_version_is_refused(calibrated, tmp_path):
    quantization = json.loads((calibrated / "config.json").read_text())["quantization_config"]
    with pytest.raises(LoadError, match=r"version 2 .* upgrade moonlet"):
        LLM(edited(calibrated, tmp_path, quantization_config=quantization | {"version": 2}))


def test_an_interrupted_run_leaves_nothing(granite, text, tmp_path, monkeypatch):
    def interrupt(runner, layer):
        [unfinished] = tmp_path.iterdir()  # This is what a killed run leaves.
        assert unfinished.suffix == ".partial" and not (unfinished / "config.json").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(LayerRunner, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        made(granite, tmp_path / "int4", text)
    assert not any(tmp_path.iterdir())


def test_nothing_is_replaced(granite, text, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for destination in tmp_path, tmp_path / "notes.txt", granite:
        with pytest.raises(LoadError, match="exists already"):
            made(granite, destination, text)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantization": "int8"}, "makes int4"),
        ({"dtype": "float32"}, "does not take --dtype"),
        ({"load_format": "dummy"}, "real weights"),
        ({"enable_lora": True}, "does not take --enable-lora"),
        ({"speech": False}, "does not take --no-speech"),
        ({"seed": 1}, "does not take --seed"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size .* cannot be used with --text"),
        ({"tokens": 10}, "at least 64"),
    ],
)
def test_what_cannot_work_is_refused(granite, text, tmp_path, flags, message):
    with pytest.raises(LoadError, match=message):
        made(granite, tmp_path / "int4", text, **flags)
    assert not any(tmp_path.iterdir())


def test_too_little_text_and_too_few_bits_are_refused(granite, calibrated, text, tmp_path):
    (tmp_path / "short.txt").write_text("Hello")
    with pytest.raises(LoadError, match="too few"):
        made(granite, tmp_path / "int4", tmp_path / "short.txt")
    with pytest.raises(LoadError, match="already int4"):
        made(calibrated, tmp_path / "int4", text)


@pytest.mark.parametrize("name", ["self_attn.q_proj", "input_layernorm"])
def test_weights_that_are_not_finite_are_refused(llama, text, tmp_path, name):
    tensors = copies.tensors_of(llama)
    tensors[f"model.layers.1.{name}.weight"][3] = torch.nan
    with pytest.raises(LoadError, match=r"layers\.1\..*not finite"):
        made(copies.resaved(llama, tmp_path / "model", tensors), tmp_path / "int4", text)
