"""Collectives among some ranks, on one of torch.distributed's backends."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moonlet.distributed.multicast import Multicast
from moonlet.kernels.codec import Codec
from moonlet.kernels.interface import Ops

# Below this many values the latency of a second round outweighs the bytes that compressing saves.
COMPRESSED_FROM = 2**19


class Group:
    """On a GPU every method only queues its work, and so may be part of a graph."""

    def __init__(self, backend: Any, bits: int | None = None, window: int = 2) -> None:
        """`backend` is None for a rank on its own. Large sums travel in `bits`, if given.

        Up to `window` sends to a rank may be under way.
        """
        self._backend = backend
        self._window = window
        self._codec = Codec(bits) if bits else None
        self._multicast: Multicast | None = None
        self._sending: dict[int, deque[tuple[Any, Tensor]]] = {}

    def accelerate(self, ops: Ops, store: Any | None) -> None:
        """Compresses with the backend's kernels. With a store, a machine's ranks also look for a fused all-reduce."""

        def everyone(vote: bool) -> bool:
            against = torch.tensor([float(not vote)]).to(ops.device)
            self._backend.allreduce([against]).wait()
            return not against.item()

        if self._codec:
            codec = self._codec = ops.codec(self._codec.bits)
            with ops.warm_up():
                values = ops.empty((512,)).zero_()
                summed = codec.add(codec.compress(values, 2))
                codec.expand(summed[None], values[:256])
        if self._backend and store and ops.platform.is_gpu:
            place = store, self._backend.rank(), self._backend.size()
            self._multicast = Multicast.agreed(everyone, *place, ops.dtype, ops.device)

    def room(self, shape: tuple[int, ...]) -> Tensor | None:
        """Returns the memory in which a tensor is summed fastest, if there is such and it is large enough."""
        return self._multicast.room(shape) if self._multicast else None

    def sum(self, tensor: Tensor, compressible: bool = False) -> None:
        """Sums in place. Every rank ends with the same bits, or they would go on to choose different experts."""
        if self._multicast and self._multicast.holds(tensor):
            self._multicast.sum(tensor)
        elif self._codec and compressible and tensor.numel() >= COMPRESSED_FROM:
            # Each rank adds up one slice, and hands it to all. A value is rounded once on each way.
            sent = self._codec.compress(tensor.view(-1), self._backend.size())
            received = torch.empty_like(sent)
            self._backend.alltoall_base(received, sent, [], []).wait()
            self._codec.expand(self.gather(self._codec.add(received)), tensor.view(-1))
        else:
            self._backend.allreduce([tensor]).wait()

    def gather(self, piece: Tensor) -> Tensor:
        whole = piece.new_empty((self._backend.size(), *piece.shape))
        self._backend.allgather([list(whole.unbind())], [piece]).wait()
        return whole

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """`sent` has the number of rows that go to each rank in turn, and `received` the number that come from each."""
        arrived = tensor.new_empty((sum(received), *tensor.shape[1:]))
        self._backend.alltoall_base(arrived, tensor, [*received], [*sent]).wait()
        return arrived

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the tensor from the group's first rank to the others."""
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

    def receive(self, tensor: Tensor, rank: int | None) -> Callable[[], object]:
        """Returns the way to wait for it. With no `rank`, Gloo takes it from whichever rank sends first."""
        work = self._backend.recv_anysource([tensor], 0) if rank is None else self._backend.recv([tensor], rank, 0)
        wait: Callable[[], object] = work.wait
        return wait
