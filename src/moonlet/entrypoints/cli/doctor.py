"""`moonlet doctor`. Its output is meant for bug reports, so it has no key and no host name."""

import contextlib
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from moonlet.common.machine import available_memory, usable_cores
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.commands import DoctorOptions
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import Library, usable_instruction_sets
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU_DEFAULT, Ops, Precision
from moonlet.kernels.selftest import self_test
from moonlet.weights.units import size

_PACKAGES = "moonlet torch triton numpy tokenizers tiktoken llguidance pillow pillow-heif av pypdfium2 fastapi uvicorn"
_FEATURES = "avx2 fma f16c avx512f avx512bw avx512_vnni avx_vnni amx_int8 asimd asimddp i8mm sve"
_BFLOAT16 = Precision(torch.bfloat16, torch.bfloat16)
_FIRST_GPU = torch.device("cuda", 0)


def run(launch: LaunchLine[DoctorOptions] | None) -> int:
    """Returns 1 if a kernel is wrong or fails, or if there are no fast kernels at all."""
    _print_versions()
    _print_devices()
    return 0 if (_check_model(launch.settings) if launch else _self_tests()) else 1


def _check_model(settings: EngineConfig) -> bool:
    """Starts the model as `serve` would, which checks its kernels or reads the verdicts that an earlier start left."""
    from moonlet.engine.engine import Engine  # A broken library that it needs must not hide the lines above.

    print("\nKernels of the model", flush=True)
    with contextlib.closing(Engine(settings, trusted=True)) as engine:
        info = engine.info
    _line("backend", f"{info.kernels} on {info.device}")
    for line in info.kernel_report.lines:
        print(f"  {line}")
    return not info.kernel_report.has_faults


def _self_tests() -> bool:
    print("\nSelf-tests")
    passed = []
    try:
        for name in usable_instruction_sets():
            passed.append(_test(name, partial(_native, name)))
    except OSError as error:
        _line("CPU kernels", f"missing ({error}); reinstall with a C++ compiler, or a CPU runs many times slower")
    if torch.cuda.device_count():
        passed.append(_test("triton", _triton))
        passed.append(_test("torch", partial(Floor, _BFLOAT16, _FIRST_GPU)))
    return bool(passed) and all(passed)


def _print_versions() -> None:
    print("Versions")
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}")
    for package in _PACKAGES.split():
        try:
            _line(package, version(package))
        except PackageNotFoundError:
            _line(package, "not installed")


def _print_devices() -> None:
    print("\nDevices")
    cpu_info = _cpu_info()
    cpu_name = cpu_info.get("model name") or platform.processor() or platform.machine()
    _line("CPU", f"{cpu_name}, {usable_cores()} usable cores")
    if cpu_info:
        present = cpu_info.get("flags", cpu_info.get("Features", "")).split()
        _line("features", " ".join(name for name in _FEATURES.split() if name in present) or "none that moonlet uses")
    _line("free memory", size(available_memory()))

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if torch.version.hip:
        _line("GPUs", f"{len(gpus)} visible to ROCm {torch.version.hip}")
    elif torch.version.cuda:
        _line("GPUs", f"{len(gpus)} visible to CUDA {torch.version.cuda}")
    else:
        _line("GPUs", "none: this build of torch is for CPUs alone")
    for index, gpu in enumerate(gpus):
        _line(f"GPU {index}", f"{gpu.name}, {size(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}")

    backends = []
    if torch.distributed.is_available():
        backends = [name for name in ("gloo", "nccl") if torch.distributed.is_backend_available(name)]
    _line("collectives", ", ".join(backends) or "none")


def _line(name: str, text: str) -> None:
    print(f"  {name:14}{text}", flush=True)


def _cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {key.strip(): value.strip() for key, _, value in pairs}
    return {}


def _native(instruction_set: str) -> Ops:
    return Native(Library(instruction_set), CPU_DEFAULT, usable_cores())


def _triton() -> Ops:
    from moonlet.kernels.gpu.backend import Triton

    return Triton(_BFLOAT16, _FIRST_GPU)


def _test(name: str, make: Callable[[], Ops]) -> bool:
    try:
        verdicts = list(self_test(make()))
    except Exception as error:
        _line(name, f"FAILED to start: {error}")
        return False
    _line(name, "passed: " + (", ".join(verdict.check for verdict in verdicts if not verdict.fault) or "nothing"))
    for verdict in verdicts:
        if verdict.fault:
            _line("", f"FAILED {verdict.check}: {verdict.fault}")
    return not any(verdict.fault for verdict in verdicts)
