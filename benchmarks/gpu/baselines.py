"""Times other engines on the decoders that `models.py` times, at the same sizes."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.models import Workload, decode_seconds, random_tokens, text_config, written
from benchmarks.gpu.ops import Bench, Rows


def with_transformers(bench: Bench, name: str) -> Rows:
    work = Workload.of(bench)
    with bench.device:
        model = transformers.AutoModelForCausalLM.from_config(_decoder_config(bench, name), dtype=torch.bfloat16).eval()

    def run(length: int, tokens: int) -> None:
        prompt = torch.tensor([random_tokens(length)], device=bench.device)
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)

    yield *work.decode_row(name, decode_seconds(bench, partial(run, work.context), bench.size(32, 4))), "transformers"
    yield *work.prefill_row(name, bench.seconds(partial(run, work.prompt, 1), 1)), "transformers"


def with_vllm(bench: Bench, name: str) -> Rows:
    if not importlib.util.find_spec("vllm"):
        yield name, "left out: it is not installed", "vLLM"
        return
    work = Workload.of(bench)
    with tempfile.TemporaryDirectory() as folder:
        _decoder_config(bench, name).save_pretrained(folder)
        command = [sys.executable, Path(__file__).with_name("vllm_baseline.py"), folder, *map(str, work)]
        done = subprocess.run(command, capture_output=True, text=True)
    found = done.stdout.partition("\nSeconds: ")[2].partition("\n")[0]
    if not found:
        last_line = done.stderr.strip().rpartition("\n")[2]
        yield name, f"did not run ({last_line[:200]})", "vLLM"
        return
    for row, seconds in zip((work.decode_row, work.prefill_row, work.serving_row), json.loads(found), strict=True):
        yield *row(name, seconds), "vLLM"


def _decoder_config(bench: Bench, name: str) -> transformers.PretrainedConfig:
    with tempfile.TemporaryDirectory() as folder:
        text = text_config(written(bench, name, Path(folder)))
    sizes = {key: value for key, value in text.items() if key not in ("rope_scaling", "rope_parameters", "model_type")}
    if "v_head_dim" in text:
        sizes |= {"num_key_value_heads": text["num_attention_heads"], "architectures": ["DeepseekV3ForCausalLM"]}
        return transformers.DeepseekV3Config(**sizes | {"dtype": "bfloat16"})
    return transformers.Qwen3MoeConfig(**sizes | {"architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"})
