"""Experts that the CPU multiplies, in a layer that is otherwise on a GPU."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.gpu.staging import staged
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.transfer import Download, upload
from moonlet.layers.experts.cache import ExpertCache
from moonlet.layers.experts.in_memory import Experts, InMemory, choices_of, swiglu_on

_TRIAL_TOKENS = 64


class BesideGpu:
    """The tokens go to the experts. In a step with many, the experts come to the tokens, a group at a time."""

    def __init__(self, gpu: Ops, tiers: ExpertCache, experts: Experts, size: int, share: float) -> None:
        """Each expert takes `size` bytes, and is chosen by a `share` of the tokens."""
        self._gpu = gpu
        self._tiers = tiers
        self._experts = experts
        self._size = size
        self._share = share
        self._in_ram = experts if isinstance(experts, InMemory) else None
        self._kind = None  # all of a kind are streamed from the same number of tokens on
        if self._in_ram and self._in_ram.ops.packer:
            self._kind = self._in_ram.gate_up.spec, self._in_ram.down.spec, len(self._in_ram.own)
        self._sent: Download | None = None
        self.shared: Callable[[Tensor, Tensor], None] | None = None  # the GPU's work for the meantime

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        if not self.shared:
            return self._gpu.pause(self._at_once, x, chosen, weights, out, *lora)
        self._gpu.pause(self._start, x, chosen, weights, out, *lora)
        self.shared(x, out)
        return self._gpu.pause(self._finish, out, *lora)

    def _at_once(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        self._start(x, chosen, weights, out, *lora)
        self._finish(out, *lora)

    def _start(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        experts = self._in_ram
        known = self._tiers.break_even
        self._sent = None
        if self._gpu.warming_up:
            if experts and self._kind and self._kind not in known:
                self._group(experts, next(self._groups(experts)))(x, chosen, weights, out, *lora)
                known[self._kind] = self._break_even(experts)
        elif experts and len(x) * self._share > known.get(self._kind, math.inf):
            for group in self._groups(experts):
                self._group(experts, group)(x, chosen, weights, out, *lora)
            self._tiers.count("streamed", len(experts.own), self._size)
        else:
            self._sent = Download(x, chosen, weights, *lora[:1])

    def _finish(self, out: Tensor, *lora: Tensor) -> None:
        if self._sent:
            x, chosen, weights, *host_lora = self._sent.tensors()
            self._sent = None
            result = torch.zeros(out.shape)
            if lora:
                host_lora.append(torch.zeros(lora[1].shape))
            self._experts(x.float(), chosen, weights.float(), result, *host_lora)
            if lora:
                lora[1].copy_(upload(host_lora[1].numpy(), out.device))
            out.add_(upload(result.numpy(), out.device))
            if self._in_ram:
                self._tiers.count("ram", int(np.count_nonzero(choices_of(chosen, self._in_ram.own))), self._size)

    def _groups(self, experts: InMemory) -> Iterator[slice]:
        """The groups are all of one size, so that the kernels are compiled only once."""
        count = len(experts.own)
        most = max(1, self._gpu.scratch_bytes // self._size)
        size = next(size for size in range(min(most, count), 0, -1) if count % size == 0)
        return (slice(start, start + size) for start in range(0, count, size))

    def _group(self, experts: InMemory, group: slice) -> InMemory:
        """RAM holds the CPU's layout alone, so the GPU gets those bytes and rearranges them itself."""
        packer = experts.ops.packer
        own = experts.own[group]

        def repacked(weight: Any) -> Any:
            assert packer
            arrived = staged((partial(Matrix.of, data) for data in weight.data[group]), self._gpu.device)
            return self._gpu.pack((packer.read(weight.spec, data.values) for data in arrived), len(own), weight.gated)

        swiglu = swiglu_on(self._gpu, experts.swiglu, group)
        return InMemory(self._gpu, repacked(experts.gate_up), repacked(experts.down), own, swiglu)

    def _break_even(self, experts: InMemory) -> float:
        """Returns the tokens that the CPU takes through an expert in the time that it takes to stream one."""
        group = next(self._groups(experts))
        x = torch.ones(_TRIAL_TOKENS, experts.gate_up.inputs)
        ones = torch.ones(_TRIAL_TOKENS, 1)
        multiply = partial(experts, x, ones.int() * experts.own.start, ones, torch.zeros_like(x))

        def stream() -> None:
            self._group(experts, group)
            Download(self._gpu.empty((1,))).tensors()  # this waits for the GPU

        return _seconds(stream) / group.stop / (_seconds(multiply) / _TRIAL_TOKENS)


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
