import shutil

import pytest

from fixtures.copies import FORMATS, gptq, quantized
from fixtures.miniatures import edited
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy
from moonlet.weights.sources.safetensors import FileTensor


@pytest.fixture
def broken(granite, tmp_path, monkeypatch):
    """A checkpoint to damage. Every fault must be found before any tensor is read."""
    monkeypatch.setattr(FileTensor, "read", lambda entry: pytest.fail("a tensor was read"))
    return shutil.copytree(granite, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel., which moonlet does not support"),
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


def spec_of(folder, **settings):
    return ModelSpec.of(EngineConfig.from_flags(model=str(folder), **settings))


@pytest.mark.parametrize(("asked", "confirms"), [("gptq", True), ("gptq_marlin", True), ("awq_marlin", False)])
def test_the_flag_only_confirms_a_stored_format(asked, confirms, llama, tmp_path):
    copy = edited(llama, tmp_path, quantization_config=FORMATS["gptq"].config)
    if confirms:
        assert spec_of(copy, quantization=asked).checkpoint.quantization == "gptq"
    else:
        with pytest.raises(LoadError, match=r"--quantization is awq_marlin, but .* is gptq"):
            spec_of(copy, quantization=asked)


@pytest.mark.parametrize(("size", "lines"), [(32, 0), (8, 1)])
def test_widening_is_said_once_with_its_cost(size, lines, llama, tmp_path, caplog):
    spec = spec_of(quantized(llama, tmp_path, gptq(size=size, sym=True))[0], pipeline_parallel_size=2)
    for rank in range(2):
        spec.survey(spec.source(), Policy(), rank)
    assert len(caplog.messages) == lines
    assert all("int4" in line and "MB on disk take" in line for line in caplog.messages)


@pytest.mark.parametrize("name", ["gptq 3 bits", "awq", "auto_gptq", "bytes deepseek", "fp4 modelopt", "fp4 quark"])
def test_a_config_alone_gives_the_size_of_a_copy(name, llama, tmp_path):
    copy, _ = quantized(llama, tmp_path, FORMATS[name])
    real = spec_of(copy).estimate(Policy()).resident_bytes
    (copy / "model.safetensors").unlink()
    assert spec_of(copy).estimate(Policy()).resident_bytes == real


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_a_cpu_gets_an_8_bit_cache_unless_it_is_to_be_exact(granite, name):
    def token_bytes(**settings):
        spec = spec_of(granite, **settings)
        return spec.estimate(Policy.of(spec.settings, gpu=False)).token_bytes

    config = spec_of(granite).checkpoint.config
    scales = config["num_hidden_layers"] * config["num_key_value_heads"] * 2 * 4
    assert token_bytes(kv_cache_dtype=name) == token_bytes() // 2 + scales
    assert token_bytes(kv_cache_dtype=name, dtype="float32") == token_bytes() * 2
    with pytest.raises(LoadError, match="--kv-cache-dtype does not work"):
        EngineConfig.from_flags(model="m", kv_cache_dtype=name, dtype="float32").without_effect(gpu=False)
    assert not EngineConfig.from_flags(model="m", kv_cache_dtype=name).without_effect(gpu=False)
