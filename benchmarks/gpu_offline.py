"""The real models at their real widths on torch's `meta` device, as they would be served on a card that is not here."""

import tempfile
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.dimensions import KIMI_K2, KIMI_VL, QWEN3_OMNI, shallow, written
from moonlet.config.engine import EngineConfig
from moonlet.inputs.prompt import MediaItem
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.family import Network
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Policy
from moonlet.worker.cache import StateCache
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import Capacity, ModelRunner
from moonlet.worker.sample import SamplingRow, sample
from moonlet.worker.worker import Worker

META = torch.device("meta")
CARDS = {
    card.architecture: card
    for card in (
        Card("A100", "sm_80", 108, 166912),
        Card("RTX 3090", "sm_86", 82, 101376),
        Card("RTX 4090", "sm_89", 128, 101376),
        Card("H100", "sm_90", 132, 232448),
        Card("B200", "sm_100", 148, 232448),
        Card("RTX 5090", "sm_120", 170, 101376),
        Card("MI300X", "gfx942", 304, 65536),
        Card("MI355X", "gfx950", 256, 163840),
    )
}
LAUNCH_LINES = {
    "Kimi-VL": (KIMI_VL, {}),
    "Kimi-K2.5": (KIMI_K2, {"tensor_parallel_size": 8, "kv_cache_dtype": "fp8"}),
    "Qwen3-Omni": (QWEN3_OMNI, {"quantization": "int8"}),
}
_LENGTH = 8192


@cache
def _binder(kernel: Any) -> Any:
    compiled = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, BaseBackend)


def specialization(task: Task) -> Hashable:
    """Triton's own key for the code that a task needs."""
    arguments = task.arguments
    if task.kernel.__name__ == "_fused":  # the interpreter's kernels have no keys
        arguments = tuple(triton.language.constexpr(each.__name__) for each in arguments[0]), *arguments[1:]
    return task.kernel.__name__, task.warps, str(_binder(task.kernel)(0, *arguments, task.constants)[1])


class Offline(Stream):
    """It notes each task that needs code of its own, and can compile it."""

    def __init__(self, card: Card) -> None:
        super().__init__(card, META)
        self.tasks: dict[Hashable, Task] = {}
        self.launches = 0

    def load(self, task: Task) -> None:
        self.tasks.setdefault(specialization(task), task)

    def run(self, task: Task) -> None:
        assert 0 < task.programs < 2**31
        self.load(task)
        self.launches += 1

    def compile(self, task: Task) -> Any:
        name = self.card.architecture
        target = GPUTarget("hip", name, 64) if self.card.amd else GPUTarget("cuda", int(name[3:]), 32)
        driver = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda _: 0
        )
        triton.runtime.driver.set_active(driver)
        return super().compile(task)


class _Unrecorded(Triton):
    def record(self, step: Any) -> Any:
        return step


class _Peers:
    """Each collective is one launch."""

    def __init__(self, stream: Offline, size: int) -> None:
        self._stream, self._size = stream, size

    def room(self, shape: tuple[int, ...]) -> None:
        return None

    def sum(self, tensor: torch.Tensor, compressible: bool = False) -> None:
        self._stream.launches += 1

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        self._stream.launches += 1
        return piece.new_empty((self._size, *piece.shape))


class Served:
    """The first rank of one of `LAUNCH_LINES`, made ready as a server makes it."""

    def __init__(self, name: str, stream: Offline, layers: int | None = 2, sequences: int = 64) -> None:
        config, flags = LAUNCH_LINES[name]
        if stream.card.architecture in ("sm_80", "sm_86"):
            flags = flags | {"kv_cache_dtype": "auto"}
        with tempfile.TemporaryDirectory() as folder:
            model = written(shallow(config, layers) if layers else config, Path(folder))
            spec = ModelSpec.of(EngineConfig.from_flags(model=model, load_format="dummy", **flags))
            policy, rank = Policy.of(spec.settings, gpu=True), spec.rank(0)
            self.ops = _Unrecorded(policy.precision, META, stream)
            self.ops.pack = _one_matrix(self.ops.pack)
            rank = replace(rank, peers=_Peers(stream, rank.tp_size) if rank.tp_size > 1 else None)
            loader = Loader(spec.source(META), policy, {"gpu": self.ops}, rank, estimating=True)
            self.network: Network = spec.build(loader)
        self.stream, capacity, speech = stream, Capacity(2**12, sequences, _LENGTH), self.network.speech
        self.forwards = [Worker(self.network, capacity, replay=True).runner]
        if speech:
            for decoder in speech.talker, speech.predictor.decoder:
                cache = StateCache(self.ops, capacity.pages)
                self.forwards.append(ModelRunner(decoder, cache, capacity, True, head=decoder))

    def step(self, sizes: list[int], length: int = _LENGTH, forward: ModelRunner | None = None) -> torch.Tensor:
        """Sequences that bring so many tokens, each up to this length."""
        forward, rows = forward or self.forwards[0], range(len(sizes))
        config = forward.model.config
        pages = [(row, column, column) for row in rows for column in range(-(-length // PAGE_SIZE))]
        positions = np.zeros((sum(sizes), config.rotary.axis_count), np.float32)
        ends = [length - size for size in sizes], [length] * len(sizes), [1] * len(sizes)
        step = ModelInput(rows, *ends, pages, positions, [0] * sum(sizes))
        given = None if forward is self.forwards[0] else self.ops.empty((sum(sizes), config.hidden), torch.float32)
        return forward.run(step, DeviceInputs(embeds=given)).logits

    def serve(self) -> None:
        """Steps and media of many sizes."""
        steps = [[1] * count for count in (1, 2, 3, 7, 16, 33)]
        steps += [[size] for size in (2, 4, 5, 16, 17, 64, 65, 100, 256, 300, 1000, 2048, 4097, 8192)]
        steps += [[1, 1, 1, 7], [1, 33, 500, 9, 3000], [1] * 17 + [255, 257]]
        for forward in self.forwards:
            for sizes in steps:
                logits = self.step(sizes, min(_LENGTH, max(sizes) + 600 * (len(sizes) > 1)), forward)
                sample(logits, [SamplingRow(1, 0, 9, 0.9, 0.5)] * len(logits), self.ops)
        for kind, data in _items():
            if kind in self.network.encoders:
                self.network.encode(MediaItem(kind, data, 0, b""))

    def launches_for_a_token(self) -> int:
        """In the graph of one stream's step: Triton's kernels, the collectives, and torch's own."""
        replay, before = self.forwards[0]._captured[1][0], self.stream.launches
        with _TorchKernels() as others:
            replay()
        return self.stream.launches - before + others.count


class _TorchKernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or "empty" in func.__name__ or "view" in func.__name__)
        return func(*args, **kwargs or {})


def _one_matrix(pack: Any) -> Any:
    """An estimate brings just the first of a stack's matrices."""

    def packed(matrices: Any, count: int, gated: bool = False) -> Any:
        weight = pack([next(iter(matrices))], 1, gated)
        return replace(weight, tensors={name: each.expand(count, -1, -1) for name, each in weight.tensors.items()})

    return packed


def _items() -> Iterator[tuple[str, np.ndarray]]:
    for frames, height, width in (1, 224, 224), (2, 224, 672), (1, 896, 896), (1, 2240, 1792):
        yield "image", np.zeros((frames, height, width, 3), np.uint8)
    for frames in 100, 730, 3000:
        yield "audio", np.zeros((frames, 128), np.float32)
    yield "brief audio", np.zeros((7, 128), np.float32)
