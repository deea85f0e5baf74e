"""What a model is to run on: some GPUs, or a machine's CPUs."""

import logging
from dataclasses import dataclass
from functools import cache

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import CPU
from moonlet.loading import gpus
from moonlet.loading.machine import available_memory

_warn_once = cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class Hardware:
    gpus: int  # 0 for a CPU
    memory: int  # of each GPU, or what is free on the machine
    free: int | None = None  # on a GPU that is at hand
    ram: int | None = None  # beside GPUs that are not

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls(0, available_memory())
        torch.cuda.empty_cache()  # of a model that this process has closed
        free, total = torch.cuda.mem_get_info(device)
        return cls(torch.cuda.device_count(), total, free)

    @classmethod
    def here(cls, settings: EngineConfig) -> "Hardware":
        return cls.of(torch.device("cuda", 0) if uses_gpu(settings) and torch.cuda.is_available() else CPU)

    def budget(self, settings: EngineConfig) -> int:
        """What one GPU's rank may take, or all ranks on a machine's CPUs together."""
        if not self.gpus:
            return self.memory
        return min(int(self.memory * settings.device.gpu_memory_utilization), self.free or self.memory)

    def host_budget(self, ranks: int) -> int:
        """The RAM of each of a machine's ranks on GPUs."""
        return (self.ram or available_memory()) // ranks


def uses_gpu(settings: EngineConfig) -> bool:
    """torch calls AMD's GPUs cuda too."""
    return settings.device.device == "cuda" or (_looks_for_gpu(settings) and not gpus.fault(settings))


def device_of(settings: EngineConfig, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    if not uses_gpu(settings):
        if _looks_for_gpu(settings) and local_rank == 0 and (makers := gpus.installed()):
            _warn_once(f"The CPU is used and not the {makers[0]} GPU: {gpus.fault(settings)}.")
        return CPU
    if fault := gpus.fault(settings):
        raise LoadError(f"--device is cuda, but {fault}.")
    if (found := torch.cuda.device_count()) < local_ranks:
        raise LoadError(f"The parallel sizes need {local_ranks} GPUs on this machine, and it has {found}.")
    if refusal := gpus.refusal(settings, local_rank):
        raise LoadError(refusal)
    return torch.device("cuda", local_rank)


def _looks_for_gpu(settings: EngineConfig) -> bool:
    return settings.device.device == "auto" and settings.device.may_use_gpu
