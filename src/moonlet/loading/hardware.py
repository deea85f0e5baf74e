"""What a model is to run on: some GPUs, or a machine's CPUs."""

import logging
from dataclasses import dataclass
from functools import cache

import torch

from moonlet.common.errors import LoadError
from moonlet.common.machine import available_memory
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import CPU
from moonlet.kernels.platform import Platform
from moonlet.loading import gpus

_warn_once = cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class Hardware:
    """This machine, or one that a plan is made for."""

    gpus: int  # 0 means that the model runs on the CPU
    memory: int  # the total of each GPU, or the free RAM if there are none
    free: int | None = None  # the free memory of a GPU, if it is known
    ram: int | None = None  # the free RAM beside the GPUs; None means that of this machine

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if not Platform.of(device).is_cuda:
            return cls(gpus=0, memory=available_memory())
        torch.cuda.empty_cache()  # torch may still hold the memory of a model that this process has closed
        free, total = torch.cuda.mem_get_info(device)
        return cls(gpus=torch.cuda.device_count(), memory=total, free=free)

    @classmethod
    def here(cls, settings: EngineConfig) -> "Hardware":
        has_gpu = uses_gpu(settings) and torch.cuda.is_available()
        return cls.of(torch.device("cuda", 0) if has_gpu else CPU)

    def budget(self, settings: EngineConfig) -> int:
        """Returns the memory that one GPU's rank may take, or that all ranks on a machine's CPUs may take together."""
        if not self.gpus:
            return self.memory
        allowed = int(self.memory * settings.device.gpu_memory_utilization)
        return min(allowed, self.free or self.memory)

    def host_budget(self, ranks: int) -> int:
        """Returns the RAM for each of a machine's GPU ranks."""
        return (self.ram or available_memory()) // ranks


def uses_gpu(settings: EngineConfig) -> bool:
    """torch calls AMD's GPUs cuda too."""
    return settings.device.device == "cuda" or (_looks_for_gpu(settings) and not gpus.fault(settings))


def device_of(settings: EngineConfig, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """Returns the device for one of this machine's ranks, or raises if the settings cannot be met."""
    if not uses_gpu(settings):
        vendors = gpus.installed()
        if vendors and local_rank == 0 and _looks_for_gpu(settings):
            _warn_once(f"The CPU is used and not the {vendors[0]} GPU: {gpus.fault(settings)}.")
        return CPU
    if fault := gpus.fault(settings):
        raise LoadError(f"--device is cuda, but {fault}.")
    found = torch.cuda.device_count()
    if found < local_ranks:
        raise LoadError(f"The parallel sizes need {local_ranks} GPUs on this machine, and it has {found}.")
    if refusal := gpus.refusal(settings, local_rank):
        raise LoadError(refusal)
    return torch.device("cuda", local_rank)


def _looks_for_gpu(settings: EngineConfig) -> bool:
    return settings.device.device == "auto" and settings.device.may_use_gpu
