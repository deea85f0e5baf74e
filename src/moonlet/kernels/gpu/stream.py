"""The one place that launches kernels."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks
from moonlet.kernels.gpu.checks.faults import cause_of, wrong_rows
from moonlet.kernels.gpu.fusion import Launch, launches
from moonlet.kernels.gpu.task import Task, leaves

log = logging.getLogger(__name__)

T = TypeVar("T")

_COUNTERS = 2**18  # far more than the tasks of one launch take
_COMPILERS = 8  # threads, each of which takes some 300 MB
_LARGEST_COMPARED = 2**26  # bytes. Only a layer's cache is larger, and writing that twice does no harm.


class Stream:
    def __init__(self, card: Card, device: torch.device) -> None:
        self.card = card
        self.device = device
        # If set, joined kernels are checked, and a warm-up leaves those that do not compile for their trials to find.
        self.checked = False
        self._joinable: dict[Hashable, bool] = {}
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
        self._next_counter = 0
        self._stages: dict[Hashable, int] = {}  # where fewer fitted than were asked for
        self._held: list[Task] | None = None
        self._warm_up_tasks: dict[Hashable, Task] | None = None

    @property
    def warming_up(self) -> bool:
        return self._warm_up_tasks is not None

    @property
    def holds_tasks(self) -> bool:
        return self._held is not None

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
                self._run_together(launch)

    def flush_behind_lone_task(self) -> None:
        """Launches the held tasks if the last is one that joins no other, as attention is.

        A held task keeps its tensors alive. Without this, a graph would need the memory of all its layers at once.
        """
        if self._held and self._held[-1].joins is None:
            self.flush()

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
        errors = (Exception,) if self.checked else ()
        if self.device.type == "cuda":
            with ThreadPoolExecutor(_COMPILERS, initializer=torch.cuda.set_device, initargs=(self.device,)) as pool:
                for task in tasks.values():
                    pool.submit(self.compile, task)  # If it fails, so does loading it.
        for task in tasks.values():
            with suppress(*errors):
                self._fitting(self.load, task)

    def run(self, task: Task) -> None:
        task.kernel[(task.programs,)](0, *task.arguments, task.constants, **_options(task))

    def compile(self, task: Task) -> Any:
        return task.kernel.warmup(0, *task.arguments, task.constants, grid=(1,), **_options(task))

    def load(self, task: Task) -> None:
        if self.device.type == "cuda":
            self.compile(task)[1, 1, 1]  # asking for a launcher loads the code

    def _run_together(self, launch: Launch) -> None:
        """Joined tasks are a kernel of their own, which may fail where each of them works."""
        joined = launch.task(self.counters(1))
        if len(launch.tasks) == 1 or not self.checked:
            self._fitting(self.run, joined)
            return
        variant = joined.arguments[0], _variant(joined)
        if variant not in self._joinable:
            fault = self._try_joined(joined, launch.tasks)
            if fault and all(self._joinable.values()):
                log.warning(f"Some kernels failed when joined in one launch ({fault}), and are launched one by one.")
            self._joinable[variant] = not fault
            return
        for task in [joined] if self._joinable[variant] else launch.tasks:
            self._fitting(self.run, task)

    def _try_joined(self, joined: Task, tasks: Sequence[Task]) -> str | None:
        """Runs the tasks both ways and returns the joined kernel's fault. The separate ones' results are kept."""
        written = [each for task in tasks for each in task.writes if each is not None]
        written = [each for each in written if each.nbytes <= _LARGEST_COMPARED]
        before = [each.clone() for each in written]
        fault = None
        try:
            self._fitting(self.run, joined)
        except Exception as error:  # Compilers raise all kinds.
            fault = cause_of(error)
        results = [each.clone() for each in written]
        for tensor, contents in zip(written, before, strict=True):
            tensor.copy_(contents)
        for task in tasks:
            self._fitting(self.run, task)
        # What neither has written may be anything, but is the same in both.
        pairs = zip(map(_finite, results), map(_finite, written), strict=True)
        return fault or ("it is wrong" if any(wrong_rows(*pair, torch.bfloat16) for pair in pairs) else None)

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


def _options(task: Task) -> dict[str, Any]:
    """Triton 3.9 warns that later releases will not fuse a product and a sum unless they are asked to."""
    return {"num_warps": task.warps, "num_stages": task.stages, "enable_fp_fusion": True}


def _finite(tensor: Tensor) -> Tensor:
    return tensor.float().nan_to_num().clamp(-1e15, 1e15) if tensor.is_floating_point() else tensor


def _variant(task: Task) -> Hashable:
    """At least all that Triton compiles a kernel anew for."""

    def kind(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value).__name__

    return task.kernel, task.constants, *map(kind, leaves(task.arguments))
