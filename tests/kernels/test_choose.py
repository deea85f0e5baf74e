import sys

import pytest
import torch

from moonlet import LoadError
from moonlet.config.device import DeviceConfig
from moonlet.kernels import cpu
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import usable_instruction_sets
from moonlet.kernels.interface import CPU, CPU_DEFAULT, EXACT


@pytest.mark.parametrize("precision", [EXACT, CPU_DEFAULT, CPU_DEFAULT._replace(cache=torch.float8_e4m3fn)])
def test_the_fastest_native_kernels_are_the_default(precision, caplog):
    assert choose_backend("auto", precision, CPU, 2).name == usable_instruction_sets()[0]
    assert not caplog.messages


@pytest.mark.parametrize("contents", [None, b"not a library"])
def test_a_missing_or_broken_library_falls_back_with_one_line(contents, tmp_path, monkeypatch, caplog):
    if contents:
        (tmp_path / "libportable.so").write_bytes(contents)
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    assert choose_backend("auto", CPU_DEFAULT, CPU, 2).name == "reference"
    [line] = caplog.messages
    assert "did not load" in line and "reference" in line and "\n" not in line
    with pytest.raises(LoadError, match="did not load"):
        choose_backend("portable", CPU_DEFAULT, CPU, 2)


def test_kernels_that_fail_their_self_test_are_passed_over(monkeypatch, caplog):
    first = usable_instruction_sets()[0]
    rope = Native.rope
    monkeypatch.setattr(Native, "rope", lambda ops, *args, **kwargs: ops.name == first or rope(ops, *args, **kwargs))
    assert choose_backend("auto", CPU_DEFAULT, CPU, 2).name != first
    assert f"The {first} kernels failed the rope self-test" in caplog.text


def test_a_gpu_without_a_working_triton_gets_torchs_kernels(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "moonlet.kernels.gpu.backend", None)
    assert choose_backend("auto", EXACT, torch.device("meta"), 1).name == "torch"
    [line] = caplog.messages
    assert "Triton did not start" in line and "torch's own kernels" in line


@pytest.mark.parametrize("kernels", ["auto", "torch", "reference"])
def test_an_override_is_refused_where_triton_is_not_in_use(kernels):
    with pytest.raises(LoadError, match="--kernel-override"):
        choose_backend(kernels, EXACT, CPU, 1, {"linear": "torch"})


@pytest.mark.parametrize("text", ["", "linear", "linear=cublas", "=torch", "linear=torch,", "rope=torch,rope=triton"])
def test_an_override_that_cannot_be_read_is_refused(text):
    assert DeviceConfig(kernel_override="rope=torch, norm = triton").kernel_overrides == {
        "rope": "torch",
        "norm": "triton",
    }
    with pytest.raises(LoadError, match="--kernel-override"):
        DeviceConfig(kernel_override=text)
