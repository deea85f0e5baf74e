"""Runs a kernel against the floor, to find out whether it is right and whether it is faster."""

import math
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.gpu.checks.cases import Case
from moonlet.kernels.gpu.checks.faults import cause_of, wrong_rows
from moonlet.kernels.gpu.checks.verdicts import SizeVerdict
from moonlet.kernels.interface import Ops
from moonlet.kernels.reference import Reference

Clock = Callable[[Callable[[], object]], float]

# Each class is checked at all of its numbers of tokens, which meet every tile that it can use, and raced at the middle.
SIZE_CLASSES = (1, 5, 16), (17, 33, 64), (65, 129, 257, 512), (513, 1025, 2049, 4097, 8192)
INTERPRETED_SIZE_CLASSES = (16,), (17,)
_ELEMENTS_IN_A_TRIAL = 2**25  # in any one argument, which leaves a vocabulary's rows far fewer tokens
# The floor must take under this share of the kernel's time. Times are noisy, and a kernel can share a launch.
_CLEARLY_FASTER = 0.9
# Its paged attention pads every sequence to the longest and records graphs while serving, which no trial shows.
_CLEARLY_FASTER_BY_OP = {"paged_attention": 0.25, "select_groups": 0.25}
_PASSING_CAUSES = OSError, MemoryError, subprocess.SubprocessError


class Race:
    def __init__(self, kernels: Ops, floor: Ops) -> None:
        self._kernels = kernels
        self._floor = floor
        is_cuda = floor.platform.is_cuda
        self.size_classes: Sequence[Sequence[int]] = SIZE_CLASSES if is_cuda else INTERPRETED_SIZE_CLASSES
        self.clock: Clock | None = device_seconds if is_cuda else None  # The interpreter's times mean nothing.

    def run(self, case: Case) -> list[SizeVerdict]:
        verdicts = []
        for sizes in self.size_classes:
            verdicts.append(self._judge(case, trial_sizes(case, sizes), sizes[-1]))
            if verdicts[-1].finding == "failed" and self.device_fault():
                # Nothing more can run in this process, so the kernel loses the classes that are left too.
                verdicts[-1] = SizeVerdict(self.size_classes[-1][-1], "failed", verdicts[-1].detail)
                break
        return verdicts

    def device_fault(self) -> str | None:
        """After a kernel has touched memory that is not its own, every later call on the card raises an error."""
        try:
            if self._floor.platform.is_cuda:
                torch.cuda.synchronize()
        except RuntimeError as error:
            return cause_of(error)
        return None

    def _judge(self, case: Case, sizes: Sequence[int], limit: int) -> SizeVerdict:
        try:
            floor_fault = ""
            for tokens in sizes:
                kernel_fault, floor_fault_here = self._check(case, tokens, limit)
                if kernel_fault:
                    return kernel_fault
                floor_fault = floor_fault or floor_fault_here
            if floor_fault or not self.clock:
                return SizeVerdict(limit, "passed", floor_fault, floor_works=not floor_fault)
            return self._time(case, sizes[len(sizes) // 2], limit, self.clock)
        except torch.OutOfMemoryError:
            return SizeVerdict(limit, "unchecked", "there was no room for the trial", lasting=False)

    def _check(self, case: Case, tokens: int, limit: int) -> tuple[SizeVerdict | None, str]:
        """Returns the kernel's fault and the floor's. Where the two disagree, the reference settles who is wrong."""
        floor_fault = ""
        try:
            wanted = self._results(case, tokens, getattr(self._floor, case.op.name))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            floor_fault = f"torch failed: {cause_of(error)}"
            wanted = self._reference_results(case, tokens)

        try:
            got = self._results(case, tokens, partial(case.op.kernel, self._kernels))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers raise all kinds.
            verdict = SizeVerdict(limit, "failed", cause_of(error), lasting=not isinstance(error, _PASSING_CAUSES))
        else:
            difference = self._difference(case, got, wanted)
            if not difference:
                return None, floor_fault
            if not floor_fault and self._reference_agrees(case, tokens, got):
                return None, "torch is wrong"
            verdict = SizeVerdict(limit, "wrong", f"{difference} at {tokens} tokens")

        if floor_fault:
            raise LoadError(
                f"Nothing fast can run {case.op.name} ({case.label}): Triton's kernel is unusable ({verdict.detail}), "
                f"and {floor_fault}. --kernels reference runs without either."
            )
        return verdict, ""

    def _time(self, case: Case, tokens: int, limit: int, clock: Clock) -> SizeVerdict:
        arguments, _ = case.prepare(self._floor, tokens)
        kernel = clock(partial(case.op.kernel, self._kernels, **arguments))
        floor = clock(partial(getattr(self._floor, case.op.name), **arguments))
        times = f"triton {kernel * 1e6:,.0f} us, torch {floor * 1e6:,.0f} us at {tokens} tokens"
        share = _CLEARLY_FASTER_BY_OP.get(case.op.name, _CLEARLY_FASTER)
        return SizeVerdict(limit, "slower" if floor < share * kernel else "passed", times)

    def _results(self, case: Case, tokens: int, op: Callable[..., Any]) -> list[Tensor]:
        arguments, written = case.prepare(self._floor, tokens)
        returned = op(**arguments)
        if self._floor.platform.is_cuda:
            torch.cuda.synchronize()  # A fault is then raised here, and blamed on what caused it.
        if returned is None or any(returned is each for each in written):
            return written
        return [*written, *(returned if isinstance(returned, tuple) else [returned])]

    def _reference_results(self, case: Case, tokens: int) -> list[Tensor]:
        return self._results(case, tokens, getattr(Reference(self._floor.precision, self._floor.device), case.op.name))

    def _reference_agrees(self, case: Case, tokens: int, got: list[Tensor]) -> bool:
        try:
            return not self._difference(case, got, self._reference_results(case, tokens))
        except torch.OutOfMemoryError:  # The reference unpacks a whole matrix at once.
            return False

    def _difference(self, case: Case, got: list[Tensor], wanted: list[Tensor]) -> str:
        """Returns how the results differ, or an empty string if they agree."""
        if [each.shape for each in got] != [each.shape for each in wanted]:
            return "its results have other shapes"
        for own, other in zip(got, wanted, strict=True):
            count = wrong_rows(own, other, self._floor.dtype)
            if count > min(math.ceil(case.op.stray_rows * len(own)), len(own) - 1):
                return f"{count} of {len(own)} rows differ"
        return ""


def trial_sizes(case: Case, sizes: Sequence[int]) -> list[int]:
    """Returns the numbers of tokens of one class, cut down to what the case has room for."""
    most_tokens = max(1, _ELEMENTS_IN_A_TRIAL // case.widest_row)
    return sorted({min(size, most_tokens) for size in sizes})


def device_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Returns the least time that the card took for `work`.

    Clearing a large buffer comes first. That empties the L2 cache, as a model's other layers do, and keeps the card
    busy while the host queues the work, so that the time is the one that a graph would take.
    """
    buffer = torch.empty(2**27, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(repeats):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        for _ in range(32):
            buffer.zero_()
        start.record()
        work()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1000)
    return min(times)
