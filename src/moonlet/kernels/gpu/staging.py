"""Brings weights from their files to a GPU. Threads read ahead into pinned memory, from which it copies by itself."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from moonlet.kernels.matrix import Matrix

T = TypeVar("T")

_THREADS = 8
_LARGEST_PINNED = 2**28  # torch keeps pinned memory for later use, so the few tensors beyond this go without


def staged(reads: Iterable[Callable[[], Matrix]], device: torch.device) -> Iterator[Matrix]:
    """What each of `reads` gives, in order, on the device."""
    if device.type != "cuda":
        return (read().to(device) for read in reads)

    def pinned(read: Callable[[], Matrix]) -> Matrix:
        with torch.cuda.device(device):  # a new thread starts on the first
            return read().map(_pinned)

    upload = partial(Tensor.to, device=device, non_blocking=True)
    return (matrix.map(upload) for matrix in ahead((partial(pinned, read) for read in reads), _THREADS))


def ahead(jobs: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Their results in order. At most twice as many as there are threads are under way or waiting to be taken."""
    with ThreadPoolExecutor(threads) as pool:
        begun: deque[Future[T]] = deque()
        for job in jobs:
            begun.append(pool.submit(job))
            if len(begun) == 2 * threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def _pinned(tensor: Tensor) -> Tensor:
    """This copy is what reads a mapped file."""
    if not tensor.is_cpu or tensor.nbytes > _LARGEST_PINNED:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
