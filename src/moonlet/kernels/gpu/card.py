"""What the kernels' tile sizes depend on, and the one place that launches them."""

from dataclasses import dataclass, field
from typing import Any

import torch
import triton


@dataclass(frozen=True)
class Card:
    name: str
    processors: int
    shared_bytes: int  # that one program may use
    amd: bool = False
    _stages: dict[Any, int] = field(default_factory=dict, compare=False)  # where fewer fitted than were asked for

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls("Triton's interpreter", 2, 2**18)
        found = triton.runtime.driver.active.utils.get_device_properties(device.index)
        name = torch.cuda.get_device_name(device)
        return cls(name, found["multiprocessor_count"], found["max_shared_mem"], torch.version.hip is not None)

    def stages(self, stage_bytes: int, fixed_bytes: int = 0) -> int:
        """How many rounds of a loop's loads to have in flight. AMD's pipeliner is made for two."""
        return max(1, min(2 if self.amd else 4, (self.shared_bytes - fixed_bytes) // stage_bytes))

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, num_stages: int = 1, **options: Any
    ) -> None:
        """Compilers differ in the shared memory that they take, so a kernel that does not fit gets fewer stages."""
        key = kernel, *options.values()
        stages = min(num_stages, self._stages.get(key, num_stages))
        try:
            kernel[grid](*arguments, num_stages=stages, **options)
        except triton.OutOfResources:
            if stages == 1:
                raise
            self._stages[key] = stages - 1
            self.launch(kernel, grid, *arguments, num_stages=stages - 1, **options)


def power_of_two(size: int) -> int:
    """The least that is at least `size`. Every dimension of a Triton block must be one."""
    return 1 << max(size - 1, 0).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)
