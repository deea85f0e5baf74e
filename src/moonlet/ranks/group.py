"""Collectives among some ranks, on one of torch.distributed's backends."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE
from moonlet.kernels.matrix import Matrix, hadamard_matrix

# Below this many values the latency of a second round outweighs the bytes that compressing saves.
COMPRESSED_FROM = 2**19


class Group:
    """On a GPU every method only queues its work, and so may be part of a graph."""

    def __init__(self, backend: Any, bits: int | None = None, window: int = 2) -> None:
        """`backend` is None for a rank on its own. Large sums travel in `bits`, if given.

        Up to `window` sends to a rank may be under way.
        """
        self._backend, self._bits, self._window = backend, bits, window
        self._sending: dict[int, deque[tuple[Any, Tensor]]] = {}

    def sum(self, tensor: Tensor, compressible: bool = False) -> None:
        """In place. Every rank ends with the same bits, or they would go on to choose different experts."""
        if not (self._bits and compressible and tensor.numel() >= COMPRESSED_FROM):
            self._backend.allreduce([tensor]).wait()
            return
        # Each rank adds up one slice, and hands it to all. A value is rounded once on each way.
        count, values = self._backend.size(), tensor.view(-1)
        # Through the Hadamard transform, so that one large value does not coarsen its whole group.
        signs = hadamard_matrix(tensor.device)
        groups = F.pad(values, (0, -len(values) % (count * GROUP_SIZE))).view(-1, GROUP_SIZE)
        sent = _compressed((groups.float() @ signs / GROUP_SIZE).view(count, -1), self._bits)
        self._backend.alltoall_base(received := torch.empty_like(sent), sent, [], []).wait()
        own = _compressed(_expanded(received, self._bits).sum(0, keepdim=True), self._bits)
        summed = _expanded(self.gather(own[0]), self._bits).view(-1, GROUP_SIZE) @ signs
        values.copy_(summed.view(-1)[: len(values)])

    def gather(self, piece: Tensor) -> Tensor:
        whole = piece.new_empty((self._backend.size(), *piece.shape))
        self._backend.allgather([list(whole.unbind())], [piece]).wait()
        return whole

    def broadcast(self, tensor: Tensor) -> None:
        """From the group's first rank."""
        if self._backend:
            self._backend.broadcast([tensor]).wait()

    def send(self, tensor: Tensor, rank: int) -> None:
        """Returns without waiting for the receiver. The tensor must not change afterwards."""
        sending = self._sending.setdefault(rank, deque())
        # Gloo tells that a send is over only by waiting for it. Old ones are, and their memory can go.
        while len(sending) >= self._window:
            sending.popleft()[0].wait()
        sending.append((self._backend.send([tensor], rank, 0), tensor))

    def flush(self) -> None:
        while self._sending:
            for work, _ in self._sending.popitem()[1]:
                work.wait()

    def receive(self, tensor: Tensor, rank: int) -> Callable[[], object]:
        """Returns the way to wait for it."""
        return self._backend.recv([tensor], rank, 0).wait


def _compressed(rows: Tensor, bits: int) -> Tensor:
    """Each row as bytes: the values of a `Matrix`, and then its bfloat16 scales."""
    groups, top = rows.float().unflatten(1, (-1, GROUP_SIZE)), 2 ** (bits - 1) - 1
    scales = (groups.abs().amax(-1, keepdim=True) / top).clamp(min=1e-30).bfloat16()
    levels = (groups / scales).round().clamp(-top, top).flatten(1).to(torch.int8)
    if bits == 4:
        halves = (levels + 8).view(torch.uint8)
        levels = halves[:, 0::2] | halves[:, 1::2] << 4
    return torch.cat((levels.view(torch.uint8), scales.flatten(1).view(torch.uint8)), dim=1)


def _expanded(rows: Tensor, bits: int) -> Tensor:
    scale_bytes = rows.shape[1] // (GROUP_SIZE * bits // 8 + 2) * 2
    values, scales = rows[:, :-scale_bytes], rows[:, -scale_bytes:].contiguous().view(torch.bfloat16)
    return Matrix.of(values.view(torch.int8) if bits == 8 else values, scales).float()
