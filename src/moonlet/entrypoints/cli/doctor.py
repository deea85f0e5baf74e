"""`moonlet doctor`. It prints no key, path or name of a host."""

import contextlib
import platform
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import Library, usable_instruction_sets
from moonlet.kernels.interface import CPU_DEFAULT, Ops, Precision
from moonlet.kernels.selftest import self_test
from moonlet.loading.machine import available_memory, usable_cores
from moonlet.loading.memory_plan import size

_PACKAGES = "moonlet torch triton numpy tokenizers tiktoken llguidance pillow pillow-heif av pypdfium2 fastapi uvicorn"
_FEATURES = "avx2 fma f16c avx512f avx512bw avx512_vnni avx_vnni amx_int8 asimd asimddp i8mm sve"


def run(options: None) -> int:
    """Fails if a self-test does, or if there are no fast kernels at all."""
    print("Versions")
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}")
    for package in _PACKAGES.split():
        try:
            _line(package, version(package))
        except PackageNotFoundError:
            _line(package, "not installed")

    print("\nDevices")
    facts = _processor()
    present = facts.get("flags", facts.get("Features", "")).split()
    _line(
        "CPU", f"{facts.get('model name') or platform.processor() or platform.machine()}, {usable_cores()} usable cores"
    )
    _line("features", " ".join(name for name in _FEATURES.split() if name in present) or "none that moonlet uses")
    _line("free memory", size(available_memory()))
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    _line("GPUs", f"{len(gpus)} visible to {runtime}" if runtime else "none: this build of torch is for CPUs alone")
    for index, gpu in enumerate(gpus):
        _line(f"GPU {index}", f"{gpu.name}, {size(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}")
    backends = [
        name
        for name in ("gloo", "nccl")
        if torch.distributed.is_available() and torch.distributed.is_backend_available(name)
    ]
    _line("collectives", ", ".join(backends) or "none")

    print("\nSelf-tests")
    passed = []
    try:
        for name in usable_instruction_sets():
            passed.append(_test(name, lambda: Native(Library(name), CPU_DEFAULT, usable_cores())))  # noqa: B023
    except OSError as error:
        _line("CPU kernels", f"missing ({error}); reinstall with a C++ compiler, or a CPU runs many times slower")
    if gpus:
        passed.append(_test("triton", _triton))
    return 0 if passed and all(passed) else 1


def _line(name: str, text: str) -> None:
    print(f"  {name:14}{text}", flush=True)


def _processor() -> dict[str, str]:
    with contextlib.suppress(OSError):
        pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {key.strip(): value.strip() for key, _, value in pairs}
    return {}


def _triton() -> Ops:
    from moonlet.kernels.gpu.backend import Triton

    return Triton(Precision(torch.bfloat16, torch.bfloat16), torch.device("cuda", 0))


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
