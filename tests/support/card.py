"""A pretend GPU. Its tensors are really the host's, but it keeps the two apart as CUDA does, notes each call that
would make the host wait and each kernel that would be compiled, and replays graphs on the memory that they were
recorded with.
"""

from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from benchmarks.gpu_offline import specialization
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import leaves
from moonlet.kernels.reference import Reference

DEVICE = torch.device("meta")
READS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cpu = DEVICE, False


def plain(tree):
    return tree_map_only(OnCard, lambda tensor: tensor.as_subclass(torch.Tensor), tree)


class Driver(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self.graph, self.launches, self.replays, self.compiled = [], None, 0, 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        leaves = tree_leaves((args, kwargs))
        asked = [torch.device(x) for x in leaves if isinstance(x, torch.device) or (isinstance(x, str) and x == "cpu")]
        on_card = any(isinstance(x, OnCard) for x in leaves)
        if not on_card and DEVICE not in asked:
            return func(*args, **kwargs)

        moves = name == "to" and asked and asked[0] != args[0].device
        self._check(name, args, kwargs, leaves, on_card, moves)
        args, kwargs = tree_map(
            lambda x: torch.device("cpu") if x is DEVICE or isinstance(x, torch.device) else x, (args, kwargs)
        )
        result = func(*args, **kwargs)
        if moves or name == "cpu":
            result = result.clone()
        if "empty" in name:
            result.view(-1).view(torch.uint8).fill_(255)  # NaN in every float type
        elif self.graph is not None:
            self.graph.append(partial(_again, func, args, kwargs, result))
        if name == "cpu" or (asked and asked[0] != DEVICE):
            return plain(result)
        return tree_map_only(
            torch.Tensor, lambda x: x if any(x is y for y in leaves) else x.as_subclass(OnCard), result
        )

    def _check(self, name, args, kwargs, leaves, on_card, moves):
        from_host = on_card and any(type(x) is torch.Tensor and x.ndim for x in leaves)
        indexing = name in ("__getitem__", "__setitem__")
        assert name not in ("numpy", "__array__"), "NumPy cannot read the device"
        assert not from_host or name == "copy_" or (indexing and isinstance(args[0], OnCard)), f"{name} mixes devices"
        index = (args[1] if isinstance(args[1], tuple) else (args[1],)) if indexing else ()
        by_list_or_mask = any(isinstance(x, list) or getattr(x, "dtype", None) == torch.bool for x in index)
        blocks = (moves and not kwargs.get("non_blocking")) or name == "tensor"
        if name in READS or from_host or by_list_or_mask or blocks or (name == "where" and len(args) == 1):
            self.waits.append(name)
            assert self.graph is None, f"{name} cannot be part of a graph"
        assert not (moves and self.graph is not None), "a graph cannot copy from memory that is about to be freed"


def _again(func, args, kwargs, result):
    for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Interpreted(Stream):
    def __init__(self, driver):
        super().__init__(Card("pretend", "sm_90", 2, 2**18), DEVICE)
        self.driver = driver

    def load(self, task):
        assert all(isinstance(x, OnCard) for x in leaves(task.arguments) if isinstance(x, torch.Tensor))
        with torch._C.DisableTorchFunction():
            self.driver.compiled.add(specialization(task))

    def run(self, task):
        self.load(task)
        with torch._C.DisableTorchFunction():
            run = partial(super().run, task._replace(arguments=plain(task.arguments)))
            self.driver.launches += 1
            run() if self.driver.graph is None else self.driver.graph.append(run)


class PretendReference(Reference):
    def __init__(self, precision):
        self.driver = Driver().__enter__()
        super().__init__(precision, DEVICE)


class Pretend(Triton):
    """Make it on the thread that is to use it."""

    def __init__(self, precision):
        self.driver = Driver().__enter__()
        super().__init__(precision, DEVICE, Interpreted(self.driver))

    @contextmanager
    def graph(self):
        graph = self.driver.graph = []

        def replay():
            self.driver.replays += 1
            with torch._C.DisableTorchFunction():
                for call in graph:
                    call()

        yield replay
        self.driver.graph = None
