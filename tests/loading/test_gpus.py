from types import SimpleNamespace

import pytest
import torch

from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading import gpus, hardware
from moonlet.loading.hardware import device_of

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by"


@pytest.fixture
def machine(monkeypatch):
    def make(drivers=("NVIDIA",), cuda="13.0", hip=None, capability=None, built=("sm_75", "sm_80", "sm_90")):
        def init():
            raise RuntimeError(OLD_DRIVER)

        major, minor = capability or (0, 0)
        gpu = SimpleNamespace(name="Card", major=major, minor=minor)
        monkeypatch.setattr(gpus, "installed", lambda: list(drivers))
        monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=cuda, hip=hip))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        hardware._warn_once.cache_clear()

    return make


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({}, "driver on your system is too old (found version 12020)."),
        ({"cuda": None}, "is built for CPUs alone"),
        ({"drivers": ["AMD"]}, "is built for NVIDIA GPUs alone"),
        ({"capability": (7, 5)}, "from Ampere (sm_80) on, and the Card is sm_75"),
        ({"capability": (12, 0)}, "has no code for the Card (sm_120)"),
    ],
)
def test_auto_says_once_why_it_takes_the_cpu_and_cuda_refuses(machine, facts, reason, caplog):
    machine(**facts)
    assert (
        device_of(EngineConfig.from_flags(model="m")).type
        == device_of(EngineConfig.from_flags(model="m")).type
        == "cpu"
    )
    [line] = caplog.messages
    assert reason in line
    with pytest.raises(LoadError) as refused:
        device_of(EngineConfig.from_flags(model="m", device="cuda"))
    assert reason in str(refused.value)


@pytest.mark.parametrize(
    ("facts", "flags"), [({"drivers": []}, {}), ({}, {"device": "cpu"}), ({}, {"kernels": "portable"})]
)
def test_nothing_is_said_where_no_gpu_is_there_or_wanted(machine, facts, flags, caplog):
    machine(**facts)
    assert device_of(EngineConfig.from_flags(model="m", **flags)).type == "cpu" and not caplog.messages


@pytest.mark.parametrize(
    ("facts", "flags"),
    [
        ({"capability": (8, 9)}, {"kv_cache_dtype": "fp8"}),
        ({"capability": (12, 0), "built": ["sm_90", "compute_90"]}, {}),
        ({"capability": (7, 5)}, {"kernels": "reference"}),
        ({"capability": (9, 4), "cuda": None, "hip": "7.0", "built": ["gfx942"]}, {"kv_cache_dtype": "fp8"}),
    ],
)
def test_cards_that_can(machine, facts, flags):
    machine(**facts)
    assert device_of(EngineConfig.from_flags(model="m", **flags)) == torch.device("cuda", 0)


@pytest.mark.parametrize("minor", [0, 6])
def test_an_fp8_cache_is_refused_by_name_on_ampere(machine, minor):
    machine(capability=(8, minor))
    with pytest.raises(LoadError, match=f"--kv-cache-dtype fp8 needs .* the Card is sm_8{minor}"):
        device_of(EngineConfig.from_flags(model="m", kv_cache_dtype="fp8"))
    with pytest.raises(LoadError, match="--kv-cache-dtype int8 is for CPUs"):
        device_of(EngineConfig.from_flags(model="m", kv_cache_dtype="int8"))
