"""Why a GPU that is there cannot be used, or cannot do what was asked."""

import re
from pathlib import Path

import torch

from moonlet.config.engine import EngineConfig

_DRIVERS = {"NVIDIA": Path("/dev/nvidiactl"), "AMD": Path("/dev/kfd")}


def installed() -> list[str]:
    """The makers whose drivers are loaded, whatever torch was built for."""
    return [maker for maker, path in _DRIVERS.items() if path.exists()]


def fault(settings: EngineConfig) -> str | None:
    """None if the first GPU can run a model."""
    build, makers = f"torch {torch.__version__}", installed()
    built_for = "AMD" if torch.version.hip else "NVIDIA" if torch.version.cuda else None
    if not torch.cuda.is_available():
        if not built_for or (makers and built_for not in makers):
            return f"{build} sees no GPU, since it is built for {f'{built_for} GPUs' if built_for else 'CPUs'} alone"
        try:
            torch.cuda.init()  # which raises the reason, such as a driver that is too old
        except RuntimeError as error:
            return f"{build} says: {str(error).partition(chr(10))[0].partition('. ')[0].rstrip('.')}"
        return f"{build} sees no GPU"

    gpu = torch.cuda.get_device_properties(0)
    if built_for == "NVIDIA" and not _has_code_for(gpu.major, gpu.minor):
        return f"{build} has no code for the {gpu.name} (sm_{gpu.major}{gpu.minor})"
    if built_for == "NVIDIA" and gpu.major < 8 and settings.device.kernels != "reference":
        return f"the kernels need a card from Ampere (sm_80) on, and the {gpu.name} is sm_{gpu.major}{gpu.minor}"
    return None


def refusal(settings: EngineConfig, index: int) -> str | None:
    """Of a setting, by a GPU that has no `fault`."""
    if settings.cache.kv_cache_dtype == "int8":
        return "--kv-cache-dtype int8 is for CPUs; a GPU's 8-bit cache is fp8."
    gpu = torch.cuda.get_device_properties(index)
    lacks_fp8 = not torch.version.hip and (gpu.major, gpu.minor) < (8, 9) and settings.device.kernels != "reference"
    if settings.cache.kv_cache_dtype != "auto" and lacks_fp8:
        return (
            f"--kv-cache-dtype {settings.cache.kv_cache_dtype} needs an NVIDIA card from Ada or Hopper (sm_89) on, "
            f"and the {gpu.name} is sm_{gpu.major}{gpu.minor}; leave the flag out."
        )
    return None


def _has_code_for(major: int, minor: int) -> bool:
    """Machine code serves the later cards of its generation, and PTX (`compute`) all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )
