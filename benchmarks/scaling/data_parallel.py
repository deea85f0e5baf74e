"""Two engines: what each holds of Granite, and how much the prefix caches of a Kimi-VL miniature give back."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cpu.perplexity import GRANITE
from benchmarks.gpu.layouts import splittable_kimi
from benchmarks.scaling.ranks import resident
from fixtures.replies import generate_reply
from moonlet import LLM, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy, Role

SHARED = {"data_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = {
    "one rank": {},
    "-tp 2": {"tensor_parallel_size": 2},
    "-dp 2": {"data_parallel_size": 2},
    "-dp 2 -ep": SHARED,
}
REPLY = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True)


def tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(30, 400), k=count)


def retained(llm: LLM) -> int:
    """Of more prompts than any cache holds, the tokens that are found again. The latest are asked first."""
    rng, one = random.Random(0), SamplingParams(max_tokens=1)
    prompts = [tokens(rng, 65) for _ in range(200)]
    for prompt in prompts:
        llm.generate(prompt, one)
    found = (generate_reply(llm, prompt, one).usage.cached_tokens for prompt in reversed(prompts))
    return sum(iter(found.__next__, 0))


def conversation_hits(llm: LLM) -> int:
    """Eight at once, of six turns each, after a system prompt that they share."""
    system = tokens(random.Random(1), 64)

    def converse(number: int) -> int:
        rng, history, hits = random.Random(100 + number), [*system], 0
        for _ in range(6):
            history += tokens(rng, rng.randint(10, 40))
            reply = generate_reply(llm, history, REPLY)
            history += reply.token_ids
            hits += reply.usage.cached_tokens
        return hits

    llm.generate(system + system[:1], REPLY)
    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(converse, range(8)))


def weights() -> None:
    [bare] = resident()  # Python and torch, which every rank has
    for name in "-dp 2", "-dp 2 -ep":
        spec = ModelSpec.of(EngineConfig.from_flags(model=GRANITE, **LAYOUTS[name]))
        weights = [spec.estimate(Policy(), rank).weights for rank in range(2)]
        experts = ", ".join(f"{sum(w.nbytes for w in own if w.role == Role.EXPERT) / 1e9:.2f}" for own in weights)
        with LLM(GRANITE, max_model_len=1024, weight_cache=False, **LAYOUTS[name]):
            held = ", ".join(f"{(size - bare) / 1e9:.2f}" for size in resident()[1:])
        print(f"Granite, {name}: {held} GB resident, with {experts} GB of experts")


def caches() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = splittable_kimi(Path(folder))
        for name, sizes in LAYOUTS.items():
            with LLM(model, load_format="dummy", kv_cache_memory_bytes=2**20, **sizes) as llm:
                hits, each = conversation_hits(llm), llm._engine.memory.cache_tokens
                print(f"{name}: caches of {each:,} tokens retain {retained(llm):,}; conversations hit {hits:,}")


if __name__ == "__main__":
    weights()
    caches()
