"""Experts that are read from the store when a step chooses them, and kept in RAM for as long as they are worth it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.kernels.interface import Ops, SwigluVariant
from moonlet.layers.experts.cache import READERS, ExpertCache
from moonlet.layers.experts.in_memory import choices_of, lora_arguments
from moonlet.weights.records import Records
from moonlet.weights.store import stacks

_HALF_LIFE = 16  # tokens, after which a choice counts half. On Granite's routing 4 to 32 do about as well
_PREFETCHED = 0.75  # the share of a token's experts. On Granite 3% of reads are then wasted, and with all 11%
_SLOTS_TO_PREFETCH = 64  # with fewer, prefetches could take the room that a step needs

Choose = Callable[[Tensor], tuple[Tensor, Tensor]]  # a layer's routing, with each token's best expert first
Claim = tuple[int, Future[None] | None]  # an expert whose slot is in use, and its read if it was not there


class OnDisk:
    """A step takes its experts in order, a run at a time, so its sums have the bits that they have in memory."""

    _choose: Choose

    def __init__(
        self, ops: Ops, tiers: ExpertCache, records: Records, own: range, swiglu: SwigluVariant | None = None
    ) -> None:
        assert ops.packer
        self._ops = ops
        self._tiers = tiers
        self._records = records
        self._own = own
        self._swiglu = swiglu
        self._slots = tiers.slots[records.stride]
        self._places = np.full(len(own), -1, np.int32)  # each expert's slot
        self._run = self._places.copy()  # the same, for those alone that are being multiplied
        self._use = np.zeros(len(own))  # the share of recent tokens that chose each
        self._gate_up, self._down = stacks(ops.packer, records.specs, self._slots.data, torch.from_numpy(self._run))
        self._early: dict[int, Future[None]] = {}  # reads that were begun as a prefetch
        self._next: OnDisk | None = None
        self._router_input: Tensor | None = None  # of the step's last token, where the experts take another

    def read_ahead(self, layer: int, choose: Choose) -> None:
        """A token changes little in one layer, so the layer before can ask this one's router what it will want."""
        self._choose = choose
        self._tiers.layers[layer] = self
        before = self._tiers.layers.get(layer - 1)
        if before and len(self._slots.worth) >= _SLOTS_TO_PREFETCH:
            before._next = self

    def note_router_input(self, x: Tensor) -> None:
        """Latent experts do not take what a router does, so they are told that before each call."""
        self._ops.pause(self._keep_router_input, x)

    def _keep_router_input(self, x: Tensor) -> None:
        self._router_input = x[-1:].clone()

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        self._ops.pause(self._step, x, chosen, weights, out, *lora)

    def _step(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        choices = choices_of(chosen, self._own)
        kept = 0.5 ** (len(x) / _HALF_LIFE)
        self._use = kept * self._use + (1 - kept) / len(x) * choices
        self._appraise(self._use + (choices > 0))  # the experts that this step needs are evicted last
        wanted = deque(np.flatnonzero(choices).tolist())
        claims: deque[Claim] = deque()
        try:
            self._claim(wanted, claims)
            router_input = x[-1:] if self._router_input is None else self._router_input
            likely = self._next._likely(router_input) if self._next else []
            while claims:
                run = _arrived(claims)
                self._claim(wanted, claims)  # the disk goes on meanwhile
                if self._next and not (wanted or claims):  # any sooner, prefetches would delay what is needed
                    self._next._begin(likely)
                self._run.fill(-1)
                self._run[run] = self._places[run]
                operands = x, self._gate_up, self._down, chosen, weights, out
                self._ops.experts(*operands, self._own.start, self._swiglu, **lora_arguments(lora))
                self._slots.worth[self._places[run]] = self._use[run]
                self._claim(wanted, claims)
        except EngineError as error:
            self._tiers.failures.report(error)
        finally:
            self._settle(claims)

    def _claim(self, wanted: deque[int], claims: deque[Claim]) -> None:
        """Claims the next experts, until enough are being read or no slot is left."""
        reading = sum(read is not None for _, read in claims)
        while wanted and reading < 2 * READERS:
            expert = wanted[0]
            read = self._early.pop(expert, None)
            if self._places[expert] < 0:
                read = self._fetch(expert)
                if read is None:
                    return
            self._slots.worth[self._places[expert]] = np.inf
            claims.append((wanted.popleft(), read))
            reading += read is not None
            self._tiers.count("disk" if read else "ram", 1, self._records.stride)

    def _likely(self, token: Tensor) -> list[int]:
        [best] = self._choose(token)[0].tolist()
        return [expert - self._own.start for expert in best[: round(_PREFETCHED * len(best))] if expert in self._own]

    def _begin(self, experts: list[int]) -> None:
        if not self._early:  # else this layer was left out of the last step
            missing = (expert for expert in experts if self._places[expert] < 0)
            self._early = {expert: read for expert in missing if (read := self._fetch(expert))}

    def _fetch(self, expert: int) -> Future[None] | None:
        if not self._slots.claim(self._places, expert):
            return None
        return self._tiers.readers.submit(self._records.read, expert, self._slots.arrays[self._places[expert]])

    def _settle(self, claims: deque[Claim]) -> None:
        """No slot may stay in use, or be taken for holding what never arrived."""
        self._tiers.count("unused", len(self._early), self._records.stride)
        reads = self._early | {expert: read for expert, read in claims if read}
        self._early = {}
        for expert, read in reads.items():
            if read.exception():  # which waits for it
                self._slots.empty(self._places[expert])
        self._appraise(self._use)

    def _appraise(self, worth: NDArray[np.float64]) -> None:
        held = np.flatnonzero(self._places >= 0)
        self._slots.worth[self._places[held]] = worth[held]
        for expert in self._early:
            self._slots.worth[self._places[expert]] = np.inf


def _arrived(claims: deque[Claim]) -> list[int]:
    """Takes the first expert, once it has been read, and all that follow it without a wait."""
    run: list[int] = []
    while claims:
        expert, read = claims[0]
        if read:
            if run and not read.done():
                break
            read.result()
        run.append(expert)
        claims.popleft()
    return run
