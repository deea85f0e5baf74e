"""The one place that answers whether a model runs on a GPU."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Platform:
    """A device, and the kind of kernels that run on it.

    The two can differ. The floor and Triton's interpreter run on a CPU too, so that a machine without a card can test
    the GPU's whole path, and the tests' pretend card is a device of its own that is not CUDA's.
    """

    device: torch.device
    gpu_kernels: bool = False  # weights, caches and steps are laid out for a GPU, whose ops are asynchronous

    @classmethod
    def of(cls, device: torch.device, kernels: str = "auto") -> "Platform":
        """`kernels` is the value of --kernels."""
        return cls(device, gpu_kernels=device.type != "cpu" or kernels in ("triton", "torch"))

    @property
    def is_gpu(self) -> bool:
        """Whether tensors lie in a device's own memory, so that the host must copy to and from them."""
        return self.device.type != "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether `torch.cuda` applies, with its streams, pinned memory and NCCL. torch calls AMD's GPUs cuda too."""
        return self.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_cuda else "CPU"

    def make_current(self) -> None:
        """Call this on each thread that uses the device, since a new thread starts on the first GPU."""
        if self.is_cuda:
            torch.cuda.set_device(self.device)
