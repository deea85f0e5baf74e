import shutil

import pytest
from safetensors.torch import load_file, save_file

from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from moonlet import LLM
from moonlet.config.engine import EngineConfig
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.weight_cache import open_store
from moonlet.weights.policy import Policy
from moonlet.weights.store_files import StoreFolder


@pytest.fixture
def start(granite, tmp_path, monkeypatch):
    """Starts a copy of the model. Returns its answer, and whether any weight was quantized."""
    model, calls, quantize = shutil.copytree(granite, tmp_path / "model"), [], Native.quantize
    monkeypatch.setattr("moonlet.kernels.choose.self_test", lambda ops: [])
    monkeypatch.setattr(Native, "quantize", lambda *args: calls.append(1) or quantize(*args))

    def start(**settings):
        calls.clear()
        with LLM(model, **{"quantization": "int4", "weight_cache_dir": str(tmp_path / "cache")} | settings) as llm:
            return chat_reply(llm, "Hello", greedy()).logprobs, bool(calls)

    return start


def test_a_second_start_quantizes_nothing_and_answers_alike(start):
    answer, worked = start()
    assert worked and start() == (answer, False) and start(weight_cache=False) == (answer, True)
    assert start(quantization="int8")[1] and start(dtype="float32")[1] and start() == (answer, False)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:999] + bytes(64) + data[1063:]]
)
def test_a_damaged_cache_is_rebuilt(start, tmp_path, damage):
    answer, _ = start()
    [path] = (tmp_path / "cache").iterdir()
    path.chmod(0o600)
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [(answer, True), (answer, False)]


def test_changed_weights_replace_their_cache(start, tmp_path):
    answer, _ = start()
    shard = tmp_path / "model" / "model.safetensors"
    save_file(
        {name: -tensor if "o_proj" in name else tensor.clone() for name, tensor in load_file(shard).items()}, shard
    )
    changed, worked = start()
    assert worked and changed != answer and len(list((tmp_path / "cache").iterdir())) == 1


def test_a_full_disk_only_skips_the_cache(start, tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert start()[1] and start()[1]
    assert "not cached" in caplog.text and not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(("sizes", "files"), [(range(1000), 0), (range(10**8), 1), (range(10**8, 10**9), 0)])
def test_16_bit_weights_are_cached_only_at_some_sizes(start, tmp_path, monkeypatch, sizes, files):
    monkeypatch.setattr("moonlet.loading.weight_cache._UNQUANTIZED_BYTES", sizes)
    assert start(quantization=None) == start(quantization=None)
    assert len(list(tmp_path.glob("cache/*"))) == files


def test_each_rank_has_a_store_of_its_own(granite, tmp_path):
    settings = EngineConfig.from_flags(
        model=str(granite), quantization="int8", tensor_parallel_size=2, weight_cache_dir=str(tmp_path)
    )
    spec, packer = ModelSpec.of(settings), choose_backend("auto", CPU_DEFAULT, CPU, 1).packer
    for rank in range(2):
        with open_store(spec, rank, spec.estimate(Policy(), rank), packer):
            pass
    assert [store.origin for store in StoreFolder(str(tmp_path)).stores()] == [str(granite)] * 2
