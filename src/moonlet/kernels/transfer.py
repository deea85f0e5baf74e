"""Copies between host and device that do not make the host wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Sequence[int], device: torch.device) -> Tensor:
    """On a CPU the result shares an array's memory. A list is taken for int64 indices."""
    tensor = torch.from_numpy(values if isinstance(values, np.ndarray) else np.array(values, np.int64))
    if device.type == "cpu":
        return tensor
    # From pageable memory, even a non-blocking copy may wait for all that was queued before it.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Returns a CPU tensor's memory. The view is kept on the tensor, since just after a step making one takes 40 µs."""
    attributes = vars(tensor)
    if "array" not in attributes:
        attributes["array"] = tensor.numpy()
    array: NDArray[Any] = attributes["array"]
    return array


def borrowed(tensor: Tensor) -> Tensor:
    """Returns the same memory without owning it. A captured step that kept its tensors could not reuse their room."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


class Download:
    """Tensors on their way to the host. Waiting for them does not wait for work that was queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.Event(blocking=True)  # it sleeps, where the default would spin
            self._arrived.record()

    def tensors(self) -> list[Tensor]:
        if self._arrived:
            self._arrived.synchronize()
        return self._copies

    def lists(self) -> list[Any]:
        return [copy.tolist() for copy in self.tensors()]
