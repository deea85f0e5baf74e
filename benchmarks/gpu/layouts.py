"""The part of the GPU benchmark that needs several GPUs: tensor parallelism beside data-parallel attention."""

import json
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.models import greedy, implementation, random_tokens
from benchmarks.gpu.ops import Bench, Rows
from fixtures import kimi, miniatures
from fixtures.dimensions import MODELS
from fixtures.oracle import logprobs_from
from moonlet import LLM

LAYOUTS = {"-tp 2": {"tensor_parallel_size": 2}, "-dp 2 -ep": {"data_parallel_size": 2, "enable_expert_parallel": True}}


def splittable_kimi(folder: Path) -> Path:
    """The miniature with heads that two ranks can divide, and so for dummy weights only."""
    config = json.loads((path := kimi.vl(folder) / "config.json").read_text())
    config["text_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    path.write_text(json.dumps(config))
    return folder


def layouts(bench: Bench) -> Rows:
    if not bench.rehearsal and torch.cuda.device_count() < 2:
        yield "Layouts", "need two GPUs"
        return
    for name, sizes in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            yield f"Check: Granite miniature, {name}", *_checked(miniatures.granite(Path(folder)), sizes)
        with tempfile.TemporaryDirectory() as folder:
            model = splittable_kimi(Path(folder))
            if not bench.rehearsal:
                (model / "config.json").write_text(json.dumps(MODELS["Kimi-VL"]))
            yield f"Kimi-VL, {name}", *_timed(bench, model, sizes)


def _checked(model: Path, sizes: dict) -> tuple[str, str]:
    """In float32 against `transformers`. Replies end at different steps, so one engine is idle for some."""
    prompts = [random_tokens(length) for length in (40, 7, 90)]
    with LLM(model, dtype="float32", max_num_seqs=4, max_model_len=512, **sizes) as llm:
        outputs = llm.generate(_batch(prompts), [greedy(4 + 8 * n, logprobs=0) for n in range(3)], use_tqdm=False)
    errors, oracle = [], transformers.GraniteMoeForCausalLM.from_pretrained(model, dtype="float32")
    for prompt, (reply,) in zip(prompts, (output.outputs for output in outputs), strict=True):
        best = logprobs_from(oracle, prompt, reply.token_ids).max(-1).values
        errors += [
            abs(at[token].logprob - b) for token, at, b in zip(reply.token_ids, reply.logprobs, best, strict=True)
        ]
    return (
        f"{'passed' if max(errors) < 2e-3 else 'FAILED'}, log-probabilities within {max(errors):.0e}",
        implementation(llm),
    )


def _timed(bench: Bench, model: Path, sizes: dict) -> tuple[str, str]:
    long, steps, streams = bench.size(8192), bench.size(1024, 4), bench.size(128, 4)
    with LLM(model, load_format="dummy", language_model_only=True, max_model_len=long + steps, **sizes) as llm:
        prompts, start = _batch([random_tokens(long) for _ in range(streams)]), time.perf_counter()
        llm.generate(prompts, greedy(steps), use_tqdm=False)
        rate = streams * steps / (time.perf_counter() - start)
    return f"{rate:,.0f} output tok/s for {streams} requests, {long:,} in and {steps:,} out", implementation(llm)


def _batch(prompts: list[list[int]]) -> list[dict]:
    return [{"prompt_token_ids": prompt} for prompt in prompts]
