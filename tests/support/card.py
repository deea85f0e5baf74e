"""A pretend GPU. Its tensors are really the host's, but it keeps the two apart as CUDA does, notes each call that
would make the host wait, and replays graphs on the memory that they were recorded with.
"""

from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card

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
        self.waits, self.graph, self.launches, self.replays = [], None, 0, 0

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
        assert name != "numpy", "NumPy cannot read the device"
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


class Pretend(Triton):
    """Make it on the thread that is to use it."""

    def __init__(self, precision):
        driver = self.driver = Driver()

        class Interpreter(Card):
            def launch(self, kernel, grid, *arguments, **options):
                assert all(isinstance(x, OnCard) for x in arguments if isinstance(x, torch.Tensor))
                with torch._C.DisableTorchFunction():
                    run = partial(super().launch, kernel, grid, *plain(arguments), **options)
                    driver.launches += 1
                    run() if driver.graph is None else driver.graph.append(run)

        super().__init__(precision, DEVICE, Interpreter("pretend", 1, 2**18))
        driver.__enter__()

    def record(self, step):
        graph = self.driver.graph = []
        step()
        self.driver.graph = None

        def replay():
            self.driver.replays += 1
            with torch._C.DisableTorchFunction():
                for call in graph:
                    call()

        return replay
