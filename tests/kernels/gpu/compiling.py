"""Compiles kernels for cards that are not here, and prints a line of JSON for each.

    python -m tests.kernels.gpu.compiling [--largest] [--only NAME] sm_90 ...

It takes one kernel of each kind that the real models, the stored formats and the self-test launch. With --largest it
takes only the few that come nearest to a card's limits. It is a program of its own because the tests' kernels are
made for the interpreter.
"""

import argparse
import json

import torch

from fixtures.formats import FORMATS
from fixtures.gpu_facts import facts_of
from fixtures.gpu_offline import CARDS, LAUNCH_LINES, META, Offline, Served
from moonlet.cache.spec import PagedSpec
from moonlet.kernels.formats import INT4, WeightFormat
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.checks.faults import cause_of
from moonlet.kernels.gpu.task import FEW_TOKENS, leaves
from moonlet.kernels.interface import ClampedSwiglu, Heads, Paging, Precision
from moonlet.kernels.low_rank import LowRankTable
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.selftest import _CHECKS, _GPU_CHECKS
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch

BFLOAT16 = WeightFormat.floats(torch.bfloat16)
# With the self-test's formats, these have every way to unpack a code or a scale. Hopper's are at sizes that loop.
STORED = {
    "sm_90": ["q2_k", "q4_k", "q5_1", "q6_k", "iq4_xs", "desc_act", "fp8_block", "nvfp4"],
    "gfx942": ["q2_k", "iq4_nl"],
}


def kind(task, finely):
    """Tasks of one kind take the same path through the code.

    Hopper's hazard depends on how a loop was scheduled, so its products are told apart `finely`.
    """
    name = task.kernel.__name__
    constants = task.constants
    if name == "_fused":
        bits = {each.T.F.BITS for each in constants.TASKS if hasattr(each, "T")}
        has_follower = len(constants.TASKS) > constants.BESIDE
        return (name, min(bits, default=0), has_follower) if finely else (name, 4 in bits)
    if hasattr(constants, "T"):
        tile = constants.T
        layout = tile.F
        if name != "_linear":
            has_biases = task.arguments[5 if name == "_by_choice" else 4] is not None
            has_situ = task.arguments[8 if name == "_by_choice" else 7] is not None
            return name, tile.TOKENS, layout.BITS if finely else 0, has_biases, has_biases and tile.GATED, has_situ
        if task.arguments[8] is not None:
            return name, "addend"
        if tile.TOKENS > FEW_TOKENS:
            return name, tile.TOKENS, layout.BITS if finely else 0
        return name, layout.BITS, layout.LEVELS, layout.OFFSETS, layout.SCALES, layout.SCATTERED_ROWS > 0
    if hasattr(constants, "KEYS"):
        cache_dtype = [*leaves(task.arguments)][2].dtype
        blocks = constants.KEY_REST > 0, constants.VALUE_REST > 0
        return name, constants.QUERIES, constants.LATENT, blocks, cache_dtype, getattr(constants, "WINDOWED", False)
    options = (getattr(constants, option, None) for option in ("STEP", "LOOKS_UP", "KEY_BLOCK"))
    return name, *options, getattr(constants, "START", None) == 0


def stack(ops, format, count, rows, inputs, gated=False):
    tensors = {name: ops.empty(*shape) for name, shape in format.tensors(rows, inputs).items()}
    return ops.pack([Matrix(format, **tensors)] * count, count, gated)


def experts(ops, format, hidden, width, tokens, clamped=False, situ=None):
    weights = stack(ops, format, 8, 2 * width, hidden, gated=True), stack(ops, format, 8, hidden, width)
    choices = ops.empty((tokens, 4), torch.int32), ops.empty((tokens, 4), torch.float32)
    biases = ops.empty((8, 2 * width), torch.float32), ops.empty((8, hidden), torch.float32)
    swiglu = ClampedSwiglu(*biases, alpha=1.702, limit=7.0) if clamped else situ
    addend = ops.empty((tokens, 4, 2 * width), torch.float32) if clamped else None  # One kernel then has both options.
    out = ops.empty((tokens, hidden), torch.float32)
    ops.experts(ops.empty((tokens, hidden)), *weights, *choices, out, 0, swiglu, addend=addend)


def attention(ops, spec, heads, tokens, window=None):
    """One token takes the tile for decoding, and more take the one for prompts."""
    indices = [ops.empty(shape, torch.int32) for shape in ((tokens,), (tokens,), (2,), (1, 512))]
    sinks = ops.empty((heads,), torch.float32) if window else None
    q = ops.empty((tokens, heads, spec.key_width))
    ops.paged_attention(q, ops.new_cache(spec, 1), Paging(*indices), 0.1, window, sinks)


def largest(ops):
    """These have the most shared memory and registers, and the loops on which the speed of decoding depends."""
    ops.linear(ops.empty((8192, 2048)), stack(ops, BFLOAT16, 1, 8192, 2048))
    experts(ops, INT4, 7168, 256, tokens=1)
    for tokens in 1, 200:
        attention(ops, PagedSpec(1, 576, 512, latent=True), 8, tokens)


def newer_features(ops):
    """They are gpt-oss's and Kimi-K3's kernels, Gemma's heads, GLM's rotation, adapters and Qwen3.5's states."""
    gain = ops.empty((7168,), torch.float32)
    ops.blend_norm(ops.empty((1, 9, 7168), torch.float32), ops.empty((1, 7168)), gain, gain, 1e-5)
    for tokens in 1, 9:
        experts(ops, FORMATS["mxfp4"], 2880, 2880, tokens, clamped=True)
        experts(ops, FORMATS["mxfp4"], 3584, 384, tokens, situ=Situ(4, 25))
    attention(ops, PagedSpec(8, 64, 64), 64, 1, window=128)
    attention(ops, PagedSpec(2, 256, 256), 8, 200, window=1024)
    slots = ops.empty((1,), torch.int32)
    table = LowRankTable((1, 4096, 2048), 1, 2, ops.dtype, META)
    addend = ops.empty((1, 4096), torch.float32)
    for x in ops.empty((1, 2048)), slots:
        ops.low_rank(x, table, slots, addend)
    ops.linear(ops.empty((1, 2048)), stack(ops, BFLOAT16, 1, 4096, 2048, gated=True), None, "gelu_tanh", addend=addend)
    rows = DeltaInputs(*(ops.empty((1, *shape)) for shape in ((16, 128), (16, 128), (32, 128), (32, 1), (32,))))
    decay = Decay(ops.empty((32,), torch.float32), ops.empty((32, 1), torch.float32))
    states = ops.empty((1, 32, 128, 128), torch.float32)
    ops.delta_rule(rows, decay, states, StateBatch(ops.empty((2,), torch.int32), slots, slots))
    q, k, v = ops.empty((1, 3, 4, 128)).unbind(1)
    heads = Heads(k, v, q, *ops.empty((2, 128), torch.float32), 1e-5, rotates_start=True)
    cos_sin = ops.empty((1, 64), torch.float32)
    ops.store(ops.new_cache(PagedSpec(4, 128, 128), 1), heads, slots, cos_sin)


def tasks_of(card, only_largest):
    """Gives the first task of each kind, with what it is for."""
    stream = Offline(card)
    ops = Triton(Precision(torch.bfloat16, torch.bfloat16), META, stream)
    seen = set()

    def new_tasks(purpose):
        for task in stream.tasks.values():
            own_kind = kind(task, finely=card.architecture == "sm_90")
            if own_kind not in seen:
                seen.add(own_kind)
                yield purpose, task
        stream.tasks.clear()

    if only_largest:
        largest(ops)
        yield from new_tasks("models")
        return
    for name in sorted(LAUNCH_LINES, key=lambda name: name != "Kimi-K2.5"):
        Served(name, stream, sequences=1)
    yield from new_tasks("models")
    newer_features(ops)
    yield from new_tasks("features")
    for name in STORED.get(card.architecture, ()):
        ops.linear(ops.empty((1, 2048)), stack(ops, FORMATS[name], 1, 4096, 2048))
        yield from new_tasks(name)
    for name, (_, check) in (_GPU_CHECKS | _CHECKS).items():
        if name != "graph":  # The models have joined kernels, and nothing can be recorded here.
            check(ops, lambda *shape: ops.empty(shape, torch.float32))
            yield from new_tasks(f"self-test: {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", choices=CARDS)
    parser.add_argument("--largest", action="store_true")
    parser.add_argument("--only", default="", help="a part of a kernel's name")
    options = parser.parse_args()
    for architecture in options.architectures:
        card = CARDS[architecture]
        for purpose, task in tasks_of(card, options.largest):
            if options.only not in task.kernel.__name__:
                continue
            try:
                facts = facts_of(Offline(card), task)
            except Exception as error:  # The others are still worth knowing about.
                facts = {"kernel": task.kernel.__name__, "error": cause_of(error)}
            print(json.dumps({"card": architecture, "for": purpose} | facts), flush=True)


if __name__ == "__main__":
    main()
