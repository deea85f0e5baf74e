"""Experts that are read from the store when a step chooses them, and kept in RAM for as long as they are worth it."""

from collections import deque
from concurrent.futures import Future, wait

import numpy as np
import torch
from torch import Tensor

from moonlet.errors import EngineError
from moonlet.kernels.interface import Ops
from moonlet.layers.experts.in_memory import choices_of
from moonlet.weights.records import Records
from moonlet.weights.store import stacks
from moonlet.weights.tiers import READERS, Tiers

_HALF_LIFE = 16  # tokens, after which a choice counts half. On Granite's routing 4 to 32 do about as well

Claim = tuple[int, Future[None] | None]  # an expert whose slot is in use, and its read if it was not there


class OnDisk:
    """A step takes its experts in order, a run at a time, so its sums have the bits that they have in memory."""

    def __init__(self, ops: Ops, tiers: Tiers, records: Records, own: range) -> None:
        assert ops.packer
        self._ops, self._tiers, self._records, self._own = ops, tiers, records, own
        self._slots = tiers.slots[records.stride]
        self._places = np.full(len(own), -1, np.int32)  # each expert's slot
        self._run = self._places.copy()  # the same, for those alone that are being multiplied
        self._use = np.zeros(len(own))  # the share of recent tokens that chose each
        self._gate_up, self._down = stacks(ops.packer, records.specs, self._slots.data, torch.from_numpy(self._run))

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor) -> None:
        self._ops.pause(self._step, x, chosen, weights, out)

    def _step(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor) -> None:
        choices, kept = choices_of(chosen, self._own), 0.5 ** (len(x) / _HALF_LIFE)
        self._use = kept * self._use + (1 - kept) / len(x) * choices
        held = np.flatnonzero(self._places >= 0)
        self._slots.worth[self._places[held]] = self._use[held] + (choices[held] > 0)  # those to come leave last
        wanted, claims = deque(np.flatnonzero(choices).tolist()), deque[Claim]()
        try:
            while wanted or claims:
                self._claim(wanted, claims)
                run = _arrived(claims)
                self._claim(wanted, claims)  # the disk goes on meanwhile
                self._run.fill(-1)
                self._run[run] = self._places[run]
                self._ops.experts(x, self._gate_up, self._down, chosen, weights, out, self._own.start)
                self._slots.worth[self._places[run]] = self._use[run]
        except Exception as error:
            self._abandon(claims)
            if self._tiers.failures is None or not isinstance(error, EngineError):
                raise
            self._tiers.failures.append(str(error))

    def _claim(self, wanted: deque[int], claims: deque[Claim]) -> None:
        """The next experts, until enough are being read or no slot is left."""
        slots, places, reading = self._slots, self._places, sum(read is not None for _, read in claims)
        while wanted and reading < 2 * READERS:
            expert, read = wanted[0], None
            if places[expert] < 0:
                if not slots.claim(places, expert):
                    return
                read = self._tiers.readers.submit(self._records.read, expert, slots.arrays[places[expert]])
                reading += 1
            slots.worth[places[expert]] = np.inf
            claims.append((wanted.popleft(), read))
            self._tiers.count("disk" if read else "ram", 1, self._records.stride)

    def _abandon(self, claims: deque[Claim]) -> None:
        """No slot may stay in use, or be taken for holding what never arrived."""
        wait([read for _, read in claims if read])
        for expert in (expert for expert, read in claims if read and read.exception()):
            self._slots.empty(self._places[expert])
        held = self._places >= 0
        self._slots.worth[self._places[held]] = self._use[held]


def _arrived(claims: deque[Claim]) -> list[int]:
    """Takes the first, once it is there, and all that follow it without a wait."""
    run: list[int] = []
    while claims and not (run and (read := claims[0][1]) and not read.done()):
        if read := claims[0][1]:
            read.result()
        run.append(claims.popleft()[0])
    return run
