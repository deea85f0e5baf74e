"""The part of the GPU benchmark that runs whole models through the Python API."""

import gc
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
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


def check(name: str, bench: Bench, **settings: object) -> Rows:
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
        with start(**settings) as llm, start(kernels="reference") as plain:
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
        f"Check: {name} miniature" + "".join(f" with {flag_name(each)}" for each in settings),
        f"{'passed' if same and error < 2e-3 else 'FAILED'}, log-probabilities within {error:.0e}",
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
            replies["disk, after a restart"] = generate_reply(llm, prompt, greedy(8, logprobs=0))
    for source, reply in replies.items():
        same = reply.logprobs == wanted.logprobs and reply.usage.cached_tokens == 96
        yield f"Check: pages from {source}", "passed" if same else "FAILED"


def timing(name: str, bench: Bench) -> Rows:
    context, long, steps, streams = bench.size(1024), bench.size(8192), bench.size(1024, 4), bench.size(64, 2)
    with tempfile.TemporaryDirectory() as folder:
        model = MINIATURES[name](Path(folder))  # for its tokenizer
        config = json.loads((model / "config.json").read_text()) if bench.rehearsal else MODELS[name]
        (model / "config.json").write_text(json.dumps(config))
        text = config.get("thinker_config", config)["text_config"]
        settings = {"load_format": "dummy", "language_model_only": True, "speech": False}
        spec = ModelSpec.of(EngineConfig.from_flags(model=str(model), **settings))
        needs = spec.estimate(Policy.of(spec.settings, gpu=True))
        with LLM(model, max_model_len=long + steps, max_num_seqs=streams, **settings) as llm:

            def run(length: int, tokens: int) -> None:
                llm.generate(random_tokens(length), greedy(tokens))

            decode = decode_seconds(bench, partial(run, context), bench.size(256, 4))
            prefill, start = bench.seconds(partial(run, long, 1), 3), time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                list(pool.map(run, [long] * streams, [steps] * streams))
            serving = time.perf_counter() - start
    llm = None
    gc.collect()
    torch.cuda.empty_cache()
    their_decode, their_prefill = _transformers(bench, text, context, long)

    beside = _vllm(text, context, bench.size(256, 4), long, steps, streams)

    read = needs.read_bytes + context * needs.token_bytes
    # Two operations for each 16-bit weight but the head's, which meets one token; attention sees half the keys.
    widths = (
        text["qk_nope_head_dim"] + text["qk_rope_head_dim"] + text["v_head_dim"]
        if "v_head_dim" in text
        else 2 * text["head_dim"]
    )
    work = (
        needs.read_bytes
        - 2 * text["vocab_size"] * text["hidden_size"]
        + text["num_hidden_layers"] * text["num_attention_heads"] * widths * long
    )
    yield (
        f"{name}: decode after {context:,}",
        f"{1 / decode:,.0f} tok/s",
        f"{read / bench.bandwidth / decode:.0%} of bandwidth",
        f"transformers: {1 / their_decode:,.1f} tok/s{beside[0]}",
    )
    yield (
        f"{name}: prefill of {long:,}",
        f"{long / prefill:,.0f} tok/s",
        f"{work * long / bench.flops / prefill:.0%} of matmul",
        f"transformers: {long / their_prefill:,.0f} tok/s{beside[1]}",
    )
    yield (
        f"{name}: {streams} requests, {long:,} in and {steps:,} out",
        f"{streams * steps / serving:,.0f} output tok/s",
        "",
        beside[2].lstrip("; "),
    )


def decode_seconds(bench: Bench, generate: partial, tokens: int) -> float:
    """For one token: what a long reply takes beyond a reply of one."""
    long, short = (bench.seconds(partial(generate, count), 1) for count in (tokens + 1, 1))
    return max(long - short, 1e-9) / tokens


def _decoder_config(text: dict) -> transformers.PretrainedConfig:
    sizes = {key: value for key, value in text.items() if key not in ("rope_scaling", "rope_parameters", "model_type")}
    if "v_head_dim" in text:
        sizes |= {"num_key_value_heads": text["num_attention_heads"], "architectures": ["DeepseekV3ForCausalLM"]}
        return transformers.DeepseekV3Config(**sizes | {"dtype": "bfloat16"})
    return transformers.Qwen3MoeConfig(**sizes | {"architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"})


def _vllm(text: dict, context: int, tokens: int, long: int, steps: int, streams: int) -> list[str]:
    """What to add to the rows of decode, prefill and serving, if it is installed."""
    if not importlib.util.find_spec("vllm"):
        return [""] * 3
    with tempfile.TemporaryDirectory() as folder:
        _decoder_config(text).save_pretrained(folder)
        program, sizes = Path(__file__).with_name("vllm_baseline.py"), map(str, (context, tokens, long, steps, streams))
        done = subprocess.run([sys.executable, program, folder, *sizes], capture_output=True, text=True)
    if not (found := done.stdout.partition("\nSeconds: ")[2].partition("\n")[0]):
        return [f"; vLLM did not run ({done.stderr.strip().rpartition(chr(10))[2][:200]})", "", ""]
    counts = zip((1, long, streams * steps), json.loads(found), strict=True)
    return [f"; vLLM: {count / seconds:,.0f} tok/s" for count, seconds in counts]


def _transformers(bench: Bench, text: dict, context: int, long: int) -> tuple[float, float]:
    """The same decoder's seconds for a token and for a long prompt."""
    config = _decoder_config(text)
    with bench.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def run(length: int, tokens: int) -> None:
        prompt = torch.tensor([random_tokens(length)], device=bench.device)
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
        )

    return decode_seconds(bench, partial(run, context), bench.size(32, 4)), bench.seconds(partial(run, long, 1), 1)


CHECKS = [partial(check, name) for name in MINIATURES] + [pages_in_and_out]
TIMINGS = [partial(timing, name) for name in ("Kimi-VL", "Qwen3-Omni")]
