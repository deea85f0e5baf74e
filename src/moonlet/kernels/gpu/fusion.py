"""Packs the tasks of a small step into fewer launches.

Tasks that do not depend on each other run side by side. A task of a single program may also follow what it depends
on: the program that finishes last goes on to run it, as the router's product goes on to choose the experts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.task import Constants, Task, arrives_last, leaves


@triton.jit
def _fused(
    base: tl.tensor, kernels: tl.tuple, arguments: tl.tuple, borders: tl.tuple, counter: tl.tensor, C: tl.constexpr
) -> None:
    BESIDE: tl.constexpr = C.BESIDE
    for n in tl.static_range(BESIDE):
        start = borders[n] // 2 - 1
        stop = borders[n + 1] // 2 - 1
        if (start <= tl.program_id(0)) & (tl.program_id(0) < stop):
            kernels[n](start, *arguments[n], _nth(C, n))
    if len(kernels) > BESIDE:  # noqa: SIM102, since the first condition is settled when compiling
        if arrives_last(counter, tl.num_programs(0)):
            for n in tl.static_range(BESIDE, len(kernels)):
                kernels[n](tl.program_id(0), *arguments[n], _nth(C, n))
                tl.debug_barrier()


@triton.constexpr_function
def _nth(constants: Constants, n: int) -> Constants:
    return constants.TASKS[n]


@dataclass
class Launch:
    beside: list[Task] = field(default_factory=list)
    after: list[Task] = field(default_factory=list)
    reads: set[object] = field(default_factory=set)
    writes: set[object] = field(default_factory=set)

    @property
    def open(self) -> bool:
        return self.beside[0].joins is not None

    @property
    def tasks(self) -> list[Task]:
        return self.beside + self.after

    def task(self, counter: Tensor) -> Task:
        tasks = self.tasks
        if len(tasks) == 1:
            return tasks[0]
        borders = [0, *accumulate(task.programs for task in self.beside)]
        # Triton would compile anew for an integer in a tuple that is 1, or a multiple of 16.
        odd = tuple(2 * border + 3 for border in borders)
        arguments = tuple(task.kernel for task in tasks), tuple(task.arguments for task in tasks), odd, counter
        constants = Constants(BESIDE=len(self.beside), TASKS=tuple(task.constants for task in tasks))
        stages = min((task.stages for task in tasks if task.stages > 1), default=1)
        return Task(_fused, borders[-1], arguments, constants, stages=stages)


def launches(tasks: Sequence[Task]) -> list[Launch]:
    """Each task goes as early as it can: no sooner than the last that writes its memory, or reads what it writes."""
    plan: list[Launch] = []
    for task in tasks:
        reads = _storages(leaves(task.arguments))
        writes = _storages(task.writes)
        place = len(plan)
        while place and not (reads & plan[place - 1].writes or writes & plan[place - 1].reads):
            place -= 1
        if task.joins == "beside or after" and place and plan[place - 1].open:
            launch = plan[place - 1]
            launch.after.append(task)
        else:
            found = next((each for each in plan[place:] if task.joins and each.open), None)
            if not found:
                found = Launch()
                plan.append(found)
            launch = found
            launch.beside.append(task)
        launch.reads |= reads
        launch.writes |= writes
    return plan


def _storages(values: Iterable[object]) -> set[object]:
    return {value.untyped_storage() for value in values if isinstance(value, Tensor)}
