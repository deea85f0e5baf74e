"""Compiles one kernel of each kind that the real models launch, and prints a line of JSON for each.

    python -m tests.kernels.gpu.compiling sm_90 ...

It is a program of its own because the tests' kernels are made for the interpreter.
"""

import json
import sys

import torch

from fixtures.formats import FORMATS
from fixtures.gpu_facts import facts_of
from fixtures.gpu_offline import CARDS, LAUNCH_LINES, META, Offline, Served
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.task import leaves
from moonlet.kernels.interface import Precision
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.selftest import _GPU_CHECKS

# Between them, every way to unpack a code or a scale. The cards without a list share their compiler with another.
STORED = {
    "sm_90": ["q2_k", "q3_k", "q4_k", "q5_1", "q6_k", "iq4_xs", "gptq4", "desc_act", "fp8_block", "nvfp4", "mxfp4"],
    "sm_80": ["q8_0", "q5_k", "fp8_block", "nvfp4"],
    "sm_100": ["nvfp4"],
    "gfx942": ["q6_k", "iq4_nl", "fp8_block", "mxfp4"],
}


def kind(task, finely):
    """Hopper's hazard depends on how a loop was scheduled, so its kernels are told apart `finely`."""
    name, constants = task.kernel.__name__, task.constants
    if name == "_fused":
        bits = [each.T.F.BITS for each in constants.TASKS if hasattr(each, "T")]
        names = [kernel.__name__ for kernel in task.arguments[0]]
        return (name, *names, *bits) if finely and 8 not in bits else (name, 4 in bits)
    if tile := getattr(constants, "T", None):
        if name == "_linear":
            return name, tile.TOKENS, *([tile.F.BITS, tile.F.INPUTS % tile.DEPTH > 0] if finely else [])
        return name, tile.TOKENS, *([tile.F.BITS == 4 and tile.GATED, tile.F.BITS] if finely else [])
    if hasattr(constants, "KEYS"):
        return name, constants.KEY_WIDTH, constants.QUERIES, [*leaves(task.arguments)][2].dtype
    return name


def tasks_of(card):
    """Each with what it is for."""
    stream, finely = Offline(card), card.architecture == "sm_90"
    for name in sorted(LAUNCH_LINES, key=lambda name: name != "Kimi-K2.5"):  # the first of each kind is taken
        Served(name, stream, sequences=1)
    ops = Triton(Precision(torch.bfloat16, torch.bfloat16), META, stream)
    firsts = {kind(task, finely): task for task in reversed(stream.tasks.values())}
    yield from (("models", task) for task in firsts.values())

    def new_tasks(purpose):
        yield from ((purpose, task) for task in stream.tasks.values())
        stream.tasks.clear()

    stream.tasks.clear()
    for name in STORED.get(card.architecture, ()):
        tensors = FORMATS[name].tensors(4096, 2048).items()
        weight = ops.pack([Matrix(FORMATS[name], **{key: ops.empty(*shape) for key, shape in tensors})], 1)
        ops.linear(ops.empty((1, 2048)), weight)
        yield from new_tasks(name)
    for name in ["large int4 matmul"] * finely + ["compression"]:
        _GPU_CHECKS[name][1](ops, lambda *shape: ops.empty(shape, torch.float32))
        yield from new_tasks(name)


if __name__ == "__main__":
    for architecture in sys.argv[1:]:
        for purpose, task in tasks_of(card := CARDS[architecture]):
            print(json.dumps({"card": architecture, "for": purpose} | facts_of(Offline(card), task)), flush=True)
