"""Times a model with its experts on the CPU. Only this part needs the CPU's kernels, and so an install."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gpu.models import check, decode_seconds, greedy, implementation, random_tokens
from benchmarks.gpu.ops import Bench, Rows
from fixtures import qwen
from fixtures.dimensions import QWEN3_OMNI
from moonlet import LLM
from moonlet.kernels.cpu.library import usable_instruction_sets


def experts_on_cpu(bench: Bench) -> Rows:
    try:
        usable_instruction_sets()
    except OSError:
        yield "Experts on the CPU", "left out: they need `pip install -e .`"
        return
    yield from check(bench, "Kimi-K2.5", cpu_moe=True)

    long, settings = bench.size(4096), {"load_format": "dummy", "language_model_only": True, "speech": False}
    with tempfile.TemporaryDirectory() as folder:
        model = qwen.omni(Path(folder))  # for its tokenizer
        if not bench.rehearsal:
            (model / "config.json").write_text(json.dumps(QWEN3_OMNI))
        with LLM(model, quantization="int4", cpu_moe=True, max_model_len=2 * long, max_num_seqs=1, **settings) as llm:

            def run(length: int, tokens: int) -> None:
                llm.generate(random_tokens(length), greedy(tokens))

            decode = decode_seconds(bench, partial(run, 8), bench.size(128, 4))
            prefill = bench.seconds(partial(run, long, 1), 2)
            break_even = llm._engine.client.core.loaded.tiers.break_even
            bounds = ", ".join(f"{tokens:,.0f}" for tokens in break_even.values())
            used = implementation(llm)
            break_even.clear()
            unstreamed = bench.seconds(partial(run, long, 1), 1)
    name = "Qwen3-Omni in int4 with --cpu-moe"
    yield f"{name}: decode", f"{1 / decode:,.1f} tok/s", used
    beside = f"streamed from {bounds or 'no'} tokens an expert; never streamed: {long / unstreamed:,.0f} tok/s"
    yield f"{name}: prefill of {long:,}", f"{long / prefill:,.0f} tok/s ({beside})", used
