"""Fixed buffers for the inputs of captured steps."""

from typing import Any

import numpy as np

from moonlet.kernels.interface import Ops
from moonlet.kernels.transfer import upload


class HostFilledBuffer:
    """A fixed buffer on the device, which the host fills through an array. On a CPU the two are the same memory."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, ops: Ops) -> None:
        self.array = np.zeros(shape, dtype)
        self.tensor = upload(self.array, ops.device)
        self._is_separate = ops.platform.is_gpu

    def upload(self) -> None:
        if self._is_separate:
            self.tensor.copy_(upload(self.array.copy(), self.tensor.device))
