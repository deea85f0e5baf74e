"""What a model is to run on: some GPUs, or a machine's CPUs."""

from dataclasses import dataclass

import torch

from moonlet.errors import LoadError
from moonlet.kernels.interface import CPU
from moonlet.loading.machine import available_memory
from moonlet.settings import Settings


@dataclass(frozen=True)
class Hardware:
    gpus: int  # 0 for a CPU
    memory: int  # of each GPU, or what is free on the machine
    free: int | None = None  # on a GPU that is at hand

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls(0, available_memory())
        torch.cuda.empty_cache()  # of a model that this process has closed
        free, total = torch.cuda.mem_get_info(device)
        return cls(torch.cuda.device_count(), total, free)

    @classmethod
    def here(cls, settings: Settings) -> "Hardware":
        return cls.of(torch.device("cuda", 0) if uses_gpu(settings) and torch.cuda.is_available() else CPU)

    def budget(self, settings: Settings) -> int:
        """What one GPU's rank may take, or all ranks on a machine's CPUs together."""
        if not self.gpus:
            return self.memory
        return min(int(self.memory * settings.gpu_memory_utilization), self.free or self.memory)


def uses_gpu(settings: Settings) -> bool:
    """torch calls AMD's GPUs cuda too."""
    return settings.device == "cuda" or (
        settings.device == "auto" and settings.may_use_gpu and torch.cuda.is_available()
    )


def device_of(settings: Settings, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    if not uses_gpu(settings):
        return CPU
    if not (found := torch.cuda.device_count()):
        raise LoadError(f"--device is cuda, but torch {torch.__version__} sees no GPU; `moonlet doctor` tells more.")
    if found < local_ranks:
        raise LoadError(f"The parallel sizes need {local_ranks} GPUs on this machine, and it has {found}.")
    return torch.device("cuda", local_rank)
