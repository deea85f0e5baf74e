"""The one place that launches kernels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks
from moonlet.kernels.gpu.fusion import launches
from moonlet.kernels.gpu.task import Task, leaves

T = TypeVar("T")

_COUNTERS = 2**18  # far more than the tasks of one launch take
_COMPILERS = 8  # threads, each of which takes some 300 MB


class Stream:
    def __init__(self, card: Card, device: torch.device) -> None:
        self.card = card
        self.device = device
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
        self._next_counter = 0
        self._stages: dict[Hashable, int] = {}  # where fewer fitted than were asked for
        self._held: list[Task] | None = None
        self._warm_up_tasks: dict[Hashable, Task] | None = None

    @property
    def warming_up(self) -> bool:
        return self._warm_up_tasks is not None

    def launch(self, task: Task) -> None:
        if self._warm_up_tasks is not None:
            self._warm_up_tasks.setdefault(_variant(task), task)
        elif self._held is not None:
            self._held.append(task)
        else:
            self._fitting(self.run, task)

    def flush(self) -> None:
        """Launch what is held back for fusion, before anything else is queued on the device."""
        while self._held:
            tasks = self._held
            self._held = []
            for launch in launches(tasks):
                self._fitting(self.run, launch.task(self.counters(1)))

    def counters(self, count: int) -> Tensor:
        """Zeros for `arrives_last`, which leaves them so. Tasks that may run side by side get different ones."""
        start = self._next_counter if self._next_counter + count <= _COUNTERS else 0
        self._next_counter = start + blocks(count, 4) * 4  # all are aligned alike
        return self._counters[start : start + count]

    def variants(self, every: Sequence[T], best: T) -> Sequence[T]:
        """An op launches the best of its variants. In a warm-up it launches them all, whatever its size."""
        return (best,) if self._warm_up_tasks is None else every

    @contextmanager
    def fusing(self, on: bool = True) -> Iterator[None]:
        self.flush()
        before = self._held
        self._held = [] if on else None
        try:
            yield
            self.flush()
        finally:
            self._held = before

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        """Nothing is launched. At the end, all that would have been is compiled, several at a time, and loaded."""
        tasks = self._warm_up_tasks = dict[Hashable, Task]()
        try:
            yield
        finally:
            self._warm_up_tasks = None
        if self.device.type == "cuda":
            with ThreadPoolExecutor(_COMPILERS, initializer=torch.cuda.set_device, initargs=(self.device,)) as pool:
                list(pool.map(self.compile, tasks.values()))
        for task in tasks.values():
            self._fitting(self.load, task)

    def run(self, task: Task) -> None:
        task.kernel[(task.programs,)](0, *task.arguments, task.constants, num_warps=task.warps, num_stages=task.stages)

    def compile(self, task: Task) -> Any:
        options = {"grid": (1,), "num_warps": task.warps, "num_stages": task.stages}
        return task.kernel.warmup(0, *task.arguments, task.constants, **options)

    def load(self, task: Task) -> None:
        if self.device.type == "cuda":
            self.compile(task)[1, 1, 1]  # asking for a launcher loads the code

    def _fitting(self, use: Callable[[Task], None], task: Task) -> None:
        """Compilers differ in the shared memory that they take, so a kernel that does not fit gets fewer stages."""
        key = task.kernel, task.constants
        if self._stages and key in self._stages:
            task = task._replace(stages=self._stages[key])
        try:
            use(task)
        except triton.OutOfResources:
            if task.stages == 1:
                raise
            self._stages[key] = task.stages - 1
            self._fitting(use, task)


def _variant(task: Task) -> Hashable:
    """At least all that Triton compiles a kernel anew for."""

    def kind(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value).__name__

    return task.kernel, task.constants, *map(kind, leaves(task.arguments))
