import re
import shlex

import pytest

from fixtures.copies import FORMATS, quantized, tensors_of
from fixtures.dimensions import KIMI_K2, KIMI_VL, QWEN3_6, QWEN3_OMNI, written
from fixtures.pooling import encoder
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.launch import parse
from moonlet.entrypoints.cli.main import main
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.policy import Policy


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, line, status=0):
        assert main(["plan", written(config, tmp_path), *shlex.split(line)]) == status
        return "".join(capsys.readouterr())

    return run


def launched(output):
    return [parse(shlex.split(line)[2:], {}).settings for line in output.splitlines() if line.startswith("moonlet")]


# The totals of the published files. A latent cache has 576 values a layer, of two bytes.
@pytest.mark.parametrize(
    ("config", "weights", "cache"),
    [(KIMI_K2, "595.", 61 * 1152), (KIMI_VL, "32.8 GB", 27 * 1152), (QWEN3_OMNI, "70.5 GB", 126976)],
)
def test_the_published_sizes(plan, config, weights, cache):
    output = plan(config, "--memory 2TB")
    assert f"as stored  {weights}" in output and f"{cache / 1000:.1f} kB a token" in output


def test_the_ceiling_is_the_bandwidth_over_the_bytes_that_a_token_reads(plan):
    attention = 2048 * (16 * 192 + 576) + 512 * 16 * 256 + 2048 * 2048
    read = 2 * (27 * attention + 3 * 2048 * 11264 + 26 * (8 * 3 * 2048 * 1408 + 64 * 2048) + 163840 * 2048)
    assert int(re.search(r"(\d+) tok/s", plan(KIMI_VL, "--devices H200"))[1]) == pytest.approx(4.8e12 / read, abs=1)


@pytest.mark.parametrize(
    ("line", "cause"), [("--devices H200 -tp 2", "need 2 GPUs"), ("--devices H200 --device cpu", "--device is cpu")]
)
def test_flags_that_contradict_the_devices_are_refused(plan, line, cause):
    output = plan(KIMI_VL, line, status=1)
    assert cause in output and not launched(output)


def test_the_launch_line_keeps_the_precision_if_it_can_and_the_flags_that_were_given(plan):
    [settings] = launched(plan(KIMI_VL, "--devices 2x80GB --max-model-len 32K --no-speech"))
    assert (settings.parallel.tensor_parallel_size, settings.model.quantization) == (2, None)
    assert (settings.scheduler.max_model_len, settings.model.speech) == (32768, False)
    output = plan(KIMI_VL, "--memory 16GiB")
    assert launched(output)[0].model.quantization == "int4" and "lowers its precision" in output


def test_an_encoder_has_no_cache_and_does_not_decode(tmp_path, capsys):
    encoder(tmp_path)
    assert main(["plan", str(tmp_path), "--devices", "2x80GB", "-dp", "2"]) == 0
    output = capsys.readouterr().out.replace(str(tmp_path), "")
    assert "An encoder keeps no cache; an input may have 128 tokens." in output
    assert not re.search("ceiling|tok/s|kB a token|KV cache|cached", output)


def test_gpus_that_the_heads_or_a_machine_cannot_span_become_stages(plan):
    assert [
        (s.parallel.tensor_parallel_size, s.parallel.pipeline_parallel_size)
        for s in launched(plan(KIMI_VL, "--devices 6x24"))
    ] == [(2, 3)]
    assert [
        (s.parallel.nnodes, s.parallel.node_rank, s.parallel.ranks)
        for s in launched(plan(KIMI_VL, "--devices 16xH100"))
    ] == [
        (2, 0, 16),
        (2, 1, 16),
    ]


def test_data_parallel_layouts_hold_a_cache_for_each_engine(plan):
    output = plan(KIMI_VL, "--devices 2x80GB -dp 2 -ep --kv-cache-memory-bytes 10G")
    table = plan(KIMI_VL, "--devices 2x80GB --kv-cache-memory-bytes 10G")
    rows = {flags: cells for flags, *cells in re.findall(r"^ *(-.+?)  +([\d.]+) GB +[\d,]+ +([\d,]+) *$", table, re.M)}
    tokens = 10 * 2**30 // (16 * 27 * 1152) * 16
    assert {flags: cached for flags, (_, cached) in rows.items()} == {
        "-tp 2": f"{tokens:,}",
        "-dp 2": f"{2 * tokens:,}",
        "-dp 2 -ep": f"{2 * tokens:,}",
    }
    mlps = 2 * 3 * 2048 * (11264 + 26 * 66 * 1408) / 1e9  # one dense layer, and 64 routed and 2 shared experts
    assert float(rows["-dp 2"][0]) - float(rows["-dp 2 -ep"][0]) == pytest.approx(mlps / 2, abs=0.1)
    assert launched(output)[0].parallel.shares_experts and launched(output)[0].parallel.all_ranks == 2


def test_a_model_that_does_not_fit_gets_its_experts_moved(plan):
    experts = 60 * 384 * 3 * 7168 * 2048 * 4.5 / 8 / 1e9
    output = plan(KIMI_K2, "--devices 36GB --memory 768GB --language-model-only")
    assert f"{experts:.1f} GB of experts, those of 60 of 60 layers, run on the CPU: a ceiling of 3." in output
    output = plan(QWEN3_OMNI, "--memory 8GiB --no-speech")
    assert "15.4 GB of experts are read from disk" in output and launched(output)[0].model.quantization == "int4"


def test_what_cannot_run_at_all_fails(plan):
    assert "needs more hardware" in plan(KIMI_VL, "--memory 1GB", status=1)


@pytest.mark.parametrize("line", ["--devices 0x80GB", "--devices lots", "--memory 0", "--memory 5PB"])
def test_sizes_that_make_no_sense(plan, line, capsys):
    with pytest.raises(SystemExit):
        plan(KIMI_VL, line)
    assert "it must be" in capsys.readouterr().err


def test_serving_names_the_flags_that_would_fit_before_any_download(kimi_vl, tmp_path, monkeypatch):
    for name in "tiktoken.model", "tokenizer_config.json":
        (tmp_path / name).write_bytes((kimi_vl / name).read_bytes())
    monkeypatch.setattr("moonlet.loading.hardware.available_memory", lambda: 4 * 10**9)
    monkeypatch.setattr(Checkpoint, "needs_download", True)
    with pytest.raises(LoadError, match=r"4\.0 GB is available\. It would fit with --quantization int4\.$"):
        LLM(written(KIMI_VL, tmp_path))


def test_a_copy_on_the_hub_is_planned_by_its_tensors_without_their_download(hub, llama, tmp_path, capsys):
    """Its config claims that all is quantized, and only attention is."""
    format = FORMATS["awq"]
    copy, _ = quantized(llama, tmp_path, format, lambda name: "self_attn" in name and format)
    hub.publish("someone/copy", copy)
    assert main(["plan", "someone/copy", "--memory", "8GB"]) == 0
    on_disk = sum(tensor.nbytes for tensor in tensors_of(copy).values())
    assert f"{on_disk / 1e6:.1f} MB" in capsys.readouterr().out and "model.safetensors" not in hub.downloads
    spec = ModelSpec.of(EngineConfig.from_flags(model="someone/copy"))
    assert spec.estimate(Policy()).weight_bytes == pytest.approx(on_disk, rel=0.01)


def test_states_are_counted_and_limit_the_sequences_that_run_at_once(plan):
    # Each of 30 layers has 32 matrices of 128 x 128, and 3 inputs of its convolution's 8,192 channels, in float32.
    state_bytes = 30 * (32 * 128 * 128 + 3 * 8192) * 4
    output = plan(QWEN3_6, "--memory 200GB --kv-cache-memory-bytes 3000000000 --max-model-len 4096")
    assert f"{state_bytes / 1e6:.1f} MB of state" in output
    assert 10 < int(re.search(r"room for (\d+) to run", output)[1]) <= 1e9 / state_bytes
