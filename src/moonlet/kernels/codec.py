"""The compressed form in which ranks may add up their results."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE
from moonlet.kernels.matrix import Matrix, hadamard_matrix


class Codec:
    """A slice travels as bytes: the values of an int8 or int4 `Matrix`, and then its bfloat16 scales.

    Groups go through the Hadamard transform, so that one large value does not coarsen its neighbours.
    """

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.group_bytes = GROUP_SIZE * bits // 8 + 2

    @staticmethod
    def groups_of(values: Tensor, slices: int) -> int:
        """In each slice. A multiple of 8, so that every slice starts at one of 16 bytes."""
        return -(-len(values) // (slices * GROUP_SIZE * 8)) * 8

    def compress(self, values: Tensor, slices: int) -> Tensor:
        """`[slices, bytes]`, of a vector that is padded with zeros."""
        padded = F.pad(values, (0, slices * self.groups_of(values, slices) * GROUP_SIZE - len(values)))
        return self._rounded(padded.view(slices, -1, GROUP_SIZE).float() @ hadamard_matrix(values.device) / GROUP_SIZE)

    def add(self, slices: Tensor) -> Tensor:
        """The sum of compressed slices, compressed."""
        return self._rounded(self._floats(slices).sum(0).view(1, -1, GROUP_SIZE))[0]

    def expand(self, slices: Tensor, out: Tensor) -> None:
        out.copy_((self._floats(slices).view(-1, GROUP_SIZE) @ hadamard_matrix(out.device)).view(-1)[: len(out)])

    def _rounded(self, groups: Tensor) -> Tensor:
        top = 2 ** (self.bits - 1) - 1
        scales = (groups.abs().amax(-1, keepdim=True) / top).clamp(min=1e-30).bfloat16()
        levels = (groups / scales).round().clamp(-top, top).flatten(1).to(torch.int8)
        if self.bits == 4:
            halves = (levels + 8).view(torch.uint8)
            levels = halves[:, 0::2] | halves[:, 1::2] << 4
        return torch.cat((levels.view(torch.uint8), scales.flatten(1).view(torch.uint8)), dim=1)

    def _floats(self, slices: Tensor) -> Tensor:
        scale_bytes = slices.shape[1] // self.group_bytes * 2
        values = slices[:, :-scale_bytes]
        scales = slices[:, -scale_bytes:].contiguous().view(torch.bfloat16)
        return Matrix.of(values.view(torch.int8) if self.bits == 8 else values, scales).float()
