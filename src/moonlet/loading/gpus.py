"""Explains why a GPU that is there cannot be used, or cannot do what was asked."""

import re
from pathlib import Path

import torch

from moonlet.config.engine import EngineConfig

_DRIVERS = {"NVIDIA": Path("/dev/nvidiactl"), "AMD": Path("/dev/kfd")}
_AMPERE = (8, 0)
_ADA = (8, 9)  # the first compute capability with FP8


def installed() -> list[str]:
    """Returns the vendors whose drivers are loaded, whatever torch was built for."""
    return [vendor for vendor, path in _DRIVERS.items() if path.exists()]


def fault(settings: EngineConfig) -> str | None:
    """Returns why the first GPU cannot run a model, or None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        return _why_none_is_seen(build)
    if _vendor_of_build() != "NVIDIA":
        return None
    gpu = torch.cuda.get_device_properties(0)
    if not _build_has_code_for(gpu.major, gpu.minor):
        return f"{build} has no code for the {gpu.name} (sm_{gpu.major}{gpu.minor})"
    if (gpu.major, gpu.minor) < _AMPERE and settings.device.kernels != "reference":
        return f"the kernels need a card from Ampere (sm_80) on, and the {gpu.name} is sm_{gpu.major}{gpu.minor}"
    return None


def refusal(settings: EngineConfig, index: int) -> str | None:
    """Returns why a usable GPU cannot honour the settings, or None if it can."""
    cache_dtype = settings.cache.kv_cache_dtype
    if cache_dtype == "int8":
        return "--kv-cache-dtype int8 is for CPUs; a GPU's 8-bit cache is fp8."
    if cache_dtype == "auto" or torch.version.hip or settings.device.kernels == "reference":
        return None
    gpu = torch.cuda.get_device_properties(index)
    if (gpu.major, gpu.minor) < _ADA:
        return (
            f"--kv-cache-dtype {cache_dtype} needs an NVIDIA card from Ada or Hopper (sm_89) on, "
            f"and the {gpu.name} is sm_{gpu.major}{gpu.minor}; leave the flag out."
        )
    return None


def _vendor_of_build() -> str | None:
    if torch.version.hip:
        return "AMD"
    return "NVIDIA" if torch.version.cuda else None


def _why_none_is_seen(build: str) -> str:
    vendor = _vendor_of_build()
    if vendor is None:
        return f"{build} sees no GPU, since it is built for CPUs alone"
    if installed() and vendor not in installed():
        return f"{build} sees no GPU, since it is built for {vendor} GPUs alone"
    try:
        torch.cuda.init()  # this raises the reason, such as a driver that is too old
    except RuntimeError as error:
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        return f"{build} says: {first_sentence.rstrip('.')}"
    return f"{build} sees no GPU"


def _build_has_code_for(major: int, minor: int) -> bool:
    """Machine code (`sm`) also runs on later cards of its generation, and PTX (`compute`) on all later cards."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, target_major, target_minor in targets:
        is_old_enough = (int(target_major), int(target_minor)) <= (major, minor)
        if is_old_enough and (kind == "compute" or int(target_major) == major):
            return True
    return not targets
