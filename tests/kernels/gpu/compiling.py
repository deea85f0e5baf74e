"""Compiles the kernels that the real models launch, for a GPU that need not be here.

    python -m tests.kernels.gpu.compiling sm_90 [--all]

The models are built at their real widths on torch's `meta` device and run as they would be served, in bfloat16.
Without --all, launches that differ only in a matrix's size are compiled once. It prints a line of JSON for each.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.dimensions import KIMI_K2, KIMI_VL, QWEN3_OMNI, shallow, written
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.interface import Precision
from moonlet.loading.model_spec import ModelSpec
from moonlet.prompt import MediaItem
from moonlet.runner.forward import Capacity, Forward
from moonlet.runner.step import Step
from moonlet.scheduler.scheduler import Chunk
from moonlet.settings import Settings
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Policy

# An H100 or H200, an MI300X and an MI355X: processors, and the bytes of shared memory that a program may use.
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 232448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 65536),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 256, 163840),
}
LAUNCHES = [
    (KIMI_VL, torch.bfloat16, {}),
    (KIMI_K2, torch.float8_e4m3fn, {"tensor_parallel_size": 8}),
    (QWEN3_OMNI, torch.bfloat16, {"quantization": "int8", "speech": False}),
]
MORE_LAUNCHES = [
    (KIMI_VL, torch.float8_e4m3fn, {"quantization": "int4", "quantize_towers": True}),
    (KIMI_K2, torch.bfloat16, {"tensor_parallel_size": 8, "enable_expert_parallel": True}),
    (QWEN3_OMNI, torch.float8_e4m3fn, {}),
]
ITEMS = {"image": np.zeros((1, 896, 896, 3), np.uint8), "audio": np.zeros((3000, 128), np.float32)}
META = torch.device("meta")


@dataclass(frozen=True)
class Compiler(Card):
    everything: bool = False
    seen: set = field(default_factory=set)

    def launch(self, kernel, grid, *arguments, num_stages=1, **options):
        assert all(1 <= size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        sizes = () if self.everything else ("OUTPUTS", "INPUTS", "EXPERTS", "EXPERT_BLOCK", "SHARING", "ACCUMULATE")
        types = [getattr(x, "dtype", x is None) for x in arguments if self.everything or "TOKENS" not in options]
        if (
            key := (kernel.__name__, *types, *(value for name, value in options.items() if name not in sizes))
        ) in self.seen:
            return
        self.seen.add(key)
        compiled = kernel.warmup(*arguments, grid=grid, num_stages=num_stages, **options)
        code = compiled.asm.get("cubin") or compiled.asm["hsaco"]
        facts = {"kernel": kernel.__name__, "shared": compiled.metadata.shared, "code": len(code), "stages": num_stages}
        print(json.dumps(facts | options), flush=True)


def serve(ops, config, settings):
    with tempfile.TemporaryDirectory() as folder:
        spec = ModelSpec.of(Settings(model=written(shallow(config), Path(folder)), load_format="dummy", **settings))
        network = spec.build(Loader(spec.source(META), Policy.of(spec.settings, gpu=True), {"gpu": ops}))
    speech, pages = network.speech, list(range(512))
    for decoder in network.decoder, *([speech.talker, speech.predictor.decoder] if speech else []):
        forward = Forward(decoder, Capacity(2**16, 64, 2**13), replay=False)
        for sizes in [1], [1] * 64, [1, 100, 8000]:
            chunks = [Chunk(0, 8192 - size, 8192, pages, True) for size in sizes]
            positions = np.zeros((sum(sizes), decoder.config.rotary.axis_count), np.float32)
            forward(Step(chunks, positions), ops.empty((sum(sizes), decoder.config.hidden), torch.float32))
    for kind in ITEMS.keys() & network.encoders.keys():
        network.encode(MediaItem(kind, ITEMS[kind], 0, b""))


def main(name, *flags):
    target, processors, shared_bytes = TARGETS[name]
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    card = Compiler(name, processors, shared_bytes, target.backend == "hip", everything="--all" in flags)
    for config, cache, settings in LAUNCHES + MORE_LAUNCHES * card.everything:
        serve(Triton(Precision(torch.bfloat16, cache), META, card), config, settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
