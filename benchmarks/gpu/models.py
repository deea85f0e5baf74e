"""The part of the GPU benchmark that runs whole models through the Python API."""

import importlib.util
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from benchmarks.gpu.ops import Bench, Rows
from fixtures import kimi, qwen
from fixtures.dimensions import MODELS
from fixtures.replies import chat_reply, generate_reply
from moonlet import LLM, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy

MINIATURES = {"Kimi-VL": kimi.vl, "Kimi-K2.5": kimi.k2, "Qwen3-Omni": qwen.omni}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(400), k=count)


def greedy(tokens: int, **options: object) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, **options)


def miniatures(bench: Bench) -> Rows:
    """A rehearsal runs only the floor, since the interpreter is slow."""
    for kernels in ["torch"] if bench.rehearsal else ["torch", "triton"]:
        for name in MINIATURES:
            yield from check(bench, name, kernels=kernels)


def check(bench: Bench, name: str, **settings: object) -> Rows:
    """In float32: text against `transformers`, and a picture against the reference kernels."""
    with tempfile.TemporaryDirectory() as folder:
        model = MINIATURES[name](Path(folder))
        oracle = qwen.oracle(model).thinker if name == "Qwen3-Omni" else kimi.oracle(model)
        picture = [
            {
                "role": "user",
                "content": [{"type": "image", "image": Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 9)}],
            }
        ]
        start = partial(LLM, model, dtype="float32", max_num_seqs=1, max_model_len=512, speech=False)
        with start(**settings) as llm, start(kernels="reference", device="cpu") as plain:
            used = implementation(llm)
            text = generate_reply(llm, random_tokens(40), greedy(8, logprobs=0))
            seen, wanted = (chat_reply(each, picture, greedy(4, logprobs=0)) for each in (llm, plain))
    with torch.no_grad():
        best = (
            oracle(input_ids=torch.tensor([text.prompt_token_ids + text.token_ids[:-1]]))
            .logits[0, -8:]
            .log_softmax(-1)
            .max(-1)
        )
    ours = torch.tensor([each.value for each in text.logprobs + seen.logprobs])
    error = float((ours - torch.tensor(best.values.tolist() + [each.value for each in wanted.logprobs])).abs().max())
    same = text.token_ids == best.indices.tolist() and seen.token_ids == wanted.token_ids
    yield (
        f"Check: {name} miniature" + "".join(f" with {flag_name(each)}" for each in settings if each != "kernels"),
        f"{'passed' if same and error < 2e-3 else 'FAILED'}, log-probabilities within {error:.0e}",
        used,
    )


def pages_in_and_out(bench: Bench) -> Rows:
    """A prompt's pages come back from RAM, and after a restart from disk, as they were on the card."""
    prompt, replies, in_ram = random_tokens(100), {}, not bench.rehearsal and importlib.util.find_spec("psutil")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as pages:
        start = partial(LLM, kimi.vl(Path(folder)), max_num_seqs=1, max_model_len=512, prefix_cache_dir=pages)
        with start(kv_offloading_size=0.1 if in_ram else 0) as llm:
            _, wanted = (generate_reply(llm, prompt, greedy(8, logprobs=0)) for _ in range(2))
            for each in (random_tokens(200), prompt) if in_ram else ():  # the first overwrites the pages
                llm._engine.reset_prefix_cache()
                replies["RAM"] = generate_reply(llm, each, greedy(8, logprobs=0))
        with start() as llm:
            used = implementation(llm)
            replies["disk, after a restart"] = generate_reply(llm, prompt, greedy(8, logprobs=0))
    for source, reply in replies.items():
        same = reply.logprobs == wanted.logprobs and reply.usage.cached_tokens == 96
        yield f"Check: pages from {source}", "passed" if same else "FAILED", used


class Workload(NamedTuple):
    context: int  # the tokens before one stream's reply
    decoded: int  # the tokens of that reply
    prompt: int
    reply: int  # the tokens of each reply, when there are many streams
    streams: int

    @classmethod
    def of(cls, bench: Bench) -> "Workload":
        return cls(bench.size(1024), bench.size(256, 4), bench.size(8192), bench.size(1024, 4), bench.size(64, 2))

    def decode_row(self, name: str, seconds: float) -> tuple[str, str]:
        return f"{name}: decode after {self.context:,}", f"{1 / seconds:,.1f} tok/s"

    def prefill_row(self, name: str, seconds: float) -> tuple[str, str]:
        return f"{name}: prefill of {self.prompt:,}", f"{self.prompt / seconds:,.0f} tok/s"

    def serving_row(self, name: str, seconds: float) -> tuple[str, str]:
        what = f"{name}: {self.streams} requests, {self.prompt:,} in and {self.reply:,} out"
        return what, f"{self.streams * self.reply / seconds:,.0f} output tok/s"


def written(bench: Bench, name: str, folder: Path) -> Path:
    """Returns a checkpoint for dummy weights, with the miniature's tokenizer. A rehearsal keeps its sizes too."""
    model = MINIATURES[name](folder)
    if not bench.rehearsal:
        (model / "config.json").write_text(json.dumps(MODELS[name]))
    return model


def text_config(model: Path) -> dict:
    config = json.loads((model / "config.json").read_text())
    return config.get("thinker_config", config)["text_config"]


def implementation(llm: LLM) -> str:
    """Names the kernels that the model runs on, after its checks and races."""
    info = llm._engine.info
    on_floor = info.kernel_report.ops_on_floor
    return f"{info.kernels}, and torch for some or all of {', '.join(on_floor)}" if on_floor else info.kernels


def timing(bench: Bench, name: str) -> Rows:
    work = Workload.of(bench)
    settings = {"load_format": "dummy", "language_model_only": True, "speech": False}
    with tempfile.TemporaryDirectory() as folder:
        model = written(bench, name, Path(folder))
        spec = ModelSpec.of(EngineConfig.from_flags(model=str(model), **settings))
        needs = spec.estimate(Policy.of(spec.settings, gpu=True))
        with LLM(model, max_model_len=work.prompt + work.reply, max_num_seqs=work.streams, **settings) as llm:

            def run(length: int, tokens: int) -> None:
                llm.generate(random_tokens(length), greedy(tokens))

            seconds = decode_seconds(bench, partial(run, work.context), work.decoded)
            share = (needs.read_bytes + work.context * needs.token_bytes) / bench.bandwidth / seconds
            yield *work.decode_row(name, seconds), implementation(llm), f"{share:.0%} of bandwidth"

            seconds = bench.seconds(partial(run, work.prompt, 1), 3)
            share = _prefill_operations(text_config(model), needs.read_bytes, work.prompt) / bench.flops / seconds
            yield *work.prefill_row(name, seconds), implementation(llm), f"{share:.0%} of matmul"

            start = time.perf_counter()
            with ThreadPoolExecutor(work.streams) as pool:
                list(pool.map(run, [work.prompt] * work.streams, [work.reply] * work.streams))
            yield *work.serving_row(name, time.perf_counter() - start), implementation(llm)


def _prefill_operations(text: dict, read_bytes: float, tokens: int) -> float:
    """Each 16-bit weight takes two for a token, but the head meets only the last. Attention sees half the keys."""
    if "v_head_dim" in text:
        widths = text["qk_nope_head_dim"] + text["qk_rope_head_dim"] + text["v_head_dim"]
    else:
        widths = 2 * text["head_dim"]
    attention = text["num_hidden_layers"] * text["num_attention_heads"] * widths * tokens
    return tokens * (read_bytes - 2 * text["vocab_size"] * text["hidden_size"] + attention)


def decode_seconds(bench: Bench, generate: partial, tokens: int) -> float:
    """For one token: what a long reply takes beyond a reply of one."""
    long, short = (bench.seconds(partial(generate, count), 1) for count in (tokens + 1, 1))
    return max(long - short, 1e-9) / tokens
