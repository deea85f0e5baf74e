import pytest
import torch

from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.platform import Platform
from moonlet.loading.needs import MemoryNeeds
from moonlet.loading.placement import describe_offload, plan_rank, token_seconds
from moonlet.weights.loader import WeightInfo
from moonlet.weights.policy import ON_CPU, Offload, Placement
from moonlet.weights.store import StoreEntry

GIB, GPU = 2**30, Placement("gpu", "gpu")


def model(home):
    """2 GiB, and 4 GiB of experts in each of ten layers after the first. A token reads a sixteenth of those."""
    experts = [
        WeightInfo(4 * GIB, 4 * GIB, GIB / 4, home, StoreEntry("", (), 64), layer=layer) for layer in range(1, 11)
    ]
    platform = Platform.of(torch.device("cuda" if home == GPU else "cpu"))
    return MemoryNeeds(platform, [WeightInfo(2 * GIB, 2 * GIB, 2 * GIB, home), *experts], 2**16, 2**17)


def plan(home, budget, ram=100, **flags):
    """In GiB. A CPU works in 1 and a GPU in 3, and a useful context takes a little over 1."""
    return plan_rank(EngineConfig.from_flags(model="m", **flags), model(home), int(budget * GIB), lambda: ram * GIB)


@pytest.mark.parametrize(
    ("budget", "flags", "layers"),
    [
        (45.1, {}, 0),
        (44.9, {}, 2),
        (42, {}, 3),
        (5.5, {}, 11),
        (46, {"max_model_len": 2**17}, 3),
        (80, {"cpu_moe": True}, 11),
        (80, {"n_cpu_moe": 4}, 4),
        (42, {"n_cpu_moe": 1}, 3),
        (80, {"cpu_offload_gb": 8}, 3),
        (80, {"cpu_offload_gb": 8.1}, 4),
    ],
)
def test_a_gpu_gives_up_the_layers_that_it_is_told_to_or_has_to(budget, flags, layers):
    assert plan(GPU, budget, **flags).offload == Offload(layers)


def test_what_ram_cannot_hold_beside_a_gpu_goes_to_disk():
    assert plan(GPU, 8, ram=42).offload == Offload(11)
    assert plan(GPU, 8, ram=12).offload == Offload(11, 9 * GIB)
    assert plan(GPU, 80, expert_cache=GIB).offload == Offload(11, GIB)


def test_a_cpu_keeps_a_useful_context_and_gives_the_rest_to_the_experts():
    assert plan(ON_CPU, 44).offload == Offload()
    tight = plan(ON_CPU, 15)
    assert tight.expert_cache == pytest.approx(9 * GIB, rel=0.01) and tight.context_length >= 2**14
    assert plan(ON_CPU, 15, max_model_len=2**17).expert_cache == pytest.approx(3.6 * GIB, rel=0.01)


def test_a_cache_that_holds_every_expert_needs_no_disk():
    assert [plan(ON_CPU, 64, expert_cache=size).expert_cache for size in (39 * GIB, 40 * GIB)] == [39 * GIB, 0]


@pytest.mark.parametrize(
    ("home", "budget", "flags", "message"),
    [
        (ON_CPU, 3, {}, r"needs 3\.3 GB of memory"),
        (GPU, 4, {}, r"needs 5\.4 GB of memory"),
        (ON_CPU, 15, {"expert_cache": 20 * GIB}, r"needs 24\.7 GB of memory"),
        (ON_CPU, 15, {"weight_cache": False}, r"needs 46\.2 GB of memory"),
        (GPU, 8, {"ram": 12, "weight_cache": False}, r"experts need 42\.9 GB of RAM"),
        (ON_CPU, 64, {"expert_cache": GIB, "data_parallel_size": 2, "enable_expert_parallel": True}, "cannot be used"),
    ],
)
def test_what_cannot_run_is_refused(home, budget, flags, message):
    with pytest.raises(LoadError, match=message):
        plan(home, budget, **flags)


def test_the_speed_adds_up_each_tiers_reads():
    settings, needs = EngineConfig.from_flags(model="m"), model(GPU).with_offload(Offload(5, 4 * GIB))
    assert token_seconds(settings, [needs]) == pytest.approx(GIB * (3.5 / 1e12 + 1 / 50e9 + 0.75 / 2e9))
    assert describe_offload(settings, [needs]).startswith(
        "17.2 GB of experts, those of 4 of 10 layers, run on the CPU and are read from disk, with 4.3 GB kept in RAM: "
        "a ceiling of 2.3 tokens a second"
    )


def test_a_model_that_does_not_fit_starts_with_no_flag_and_says_so(granite, monkeypatch, caplog):
    with LLM(granite) as llm:
        wanted, weights = chat_reply(llm, "Hello", greedy()).logprobs, llm._engine.memory.weight_bytes
    monkeypatch.setattr("moonlet.loading.hardware.available_memory", lambda: GIB + weights - 1)
    with LLM(granite) as llm:
        assert chat_reply(llm, "Hello", greedy()).logprobs == wanted
    [line] = [line for line in caplog.messages if "experts" in line]
    assert line.startswith("The model does not fit, so") and line.endswith("It would fit with --quantization int8.")
