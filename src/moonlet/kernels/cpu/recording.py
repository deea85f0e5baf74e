"""Records a step's native calls, so that it can be repeated without Python."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# All that a step may do to a tensor besides passing it to an op: look at it, or take a view of it.
_QUERIES = {"__get__", "__len__", "data_ptr", "frombuffer", "is_contiguous", "stride"}
_VIEWS = {"__getitem__", "chunk", "flatten", "split", "unbind", "unflatten", "view"}


class Recording(TorchFunctionMode):
    """Collects instructions and declared host calls. Other torch work would be skipped on replay, so it is refused."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []

    def replay(self, run: Callable[[bytes], object]) -> Callable[[], object]:
        """The instructions between two host calls become one program."""
        calls: list[Callable[[], object]] = []
        for native, steps in groupby(self.steps, lambda step: isinstance(step, bytes)):
            run_of = list(steps)
            calls += [partial(run, b"".join(run_of))] if native else run_of
        return lambda: [call() for call in calls]

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in _QUERIES or name in _VIEWS:
            result = func(*args, **(kwargs or {}))
            # Indexing and flattening copy when they cannot make a view.
            if name in _QUERIES or _storage(result[0] if isinstance(result, tuple) else result) == _storage(args[0]):
                return result
        raise RuntimeError(f"torch's {name} cannot be part of a recorded step")


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
