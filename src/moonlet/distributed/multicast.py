"""An all-reduce in one kernel, in which the NVLink switch does the adding. It is torch's, on its symmetric memory."""

import logging
import math
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from moonlet.kernels.platform import Platform

log = logging.getLogger(__name__)

_BYTES = 2**25  # larger sums are bound by the links, where NCCL does as well
_DTYPES = torch.bfloat16, torch.float32


class Multicast:
    """A buffer that every rank of a group has, and that the switch can read and write in all of them at once."""

    def __init__(self, store: Any, rank: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        """Every rank must call this. torch finds a group by its name, and takes only its store and its ranks."""
        from torch.distributed import _symmetric_memory as memory

        c10d: Any = torch._C._distributed_c10d
        self._name = uuid4().hex
        self._group = c10d.ProcessGroup(store, rank, size)
        c10d._register_process_group(self._name, self._group)
        self._buffer = memory.empty(_BYTES // dtype.itemsize, dtype=dtype, device=device)
        handle: Any = memory.rendezvous(self._buffer, self._name)  # type: ignore[arg-type]
        if not handle.multicast_ptr:
            raise RuntimeError("the GPUs could not be joined for multicast")

    @staticmethod
    def offered(dtype: torch.dtype, device: torch.device) -> bool:
        if not Platform(device).is_cuda or torch.version.hip or dtype not in _DTYPES:
            return False
        memory = torch._C._distributed_c10d._SymmetricMemory
        return memory.has_multicast_support(torch._C._autograd.DeviceType.CUDA, device.index)

    @classmethod
    def agreed(
        cls,
        everyone: Callable[[bool], bool],
        store: Any,
        rank: int,
        size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Multicast | None":
        """Returns one if it works on all ranks. `everyone` tells whether all of them have passed it True."""
        if not everyone(cls.offered(dtype, device)):
            return None
        found = None
        fault = "another rank could not start it"
        try:
            found = cls(store, rank, size, dtype, device)
        except RuntimeError as error:
            fault = str(error).partition("\n")[0]
        if everyone(found is not None) and found:  # only now, or a rank would wait in the kernel for ever
            trial = found._buffer[:4096].fill_(rank + 1)
            found.sum(trial)
            if everyone(bool((trial == size * (size + 1) // 2).all())):
                return found
            fault = "it gave a wrong sum"
        log.warning(f"The fused all-reduce is off ({fault}); NCCL's is used.")
        return None

    def room(self, shape: tuple[int, ...]) -> Tensor | None:
        """Returns the start of the buffer, if the buffer is large enough. The kernel takes whole words."""
        count = math.prod(shape)
        return self._buffer[:count].view(shape) if count <= len(self._buffer) and shape[-1] % 8 == 0 else None

    def holds(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() == self._buffer.data_ptr()

    def sum(self, tensor: Tensor) -> None:
        torch.ops.symm_mem.multimem_all_reduce_(tensor, "sum", self._name)
