"""How much of the memory of its weights and its cache an engine gives back when it sleeps, and how long that takes."""

import argparse
import time

import psutil

from benchmarks.cpu.perplexity import GRANITE
from moonlet import LLM, SamplingParams
from moonlet.kernels.interface import PAGE_SIZE

PROMPT_TOKENS = 512


def resident() -> int:
    return psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=int, default=4)
    arguments = parser.parse_args()
    prompts = [list(range(start, start + PROMPT_TOKENS)) for start in range(100, 100 + arguments.prompts)]
    params = SamplingParams(max_tokens=PAGE_SIZE, temperature=0, ignore_eos=True)

    with LLM(arguments.model, quantization=arguments.quantization, max_model_len=2 * PROMPT_TOKENS) as llm:
        before = llm.generate(prompts, params, use_tqdm=False)[0].outputs[0].token_ids
        needs = llm._engine.client.core.loaded.workers.worker.weights.needs
        # On a CPU, only the pages that have been written take memory.
        cache = needs.token_bytes * len(prompts) * (PROMPT_TOKENS + PAGE_SIZE)
        awake = resident()
        start = time.perf_counter()
        llm.sleep()
        asleep_at = time.perf_counter()
        returned = awake - resident()
        llm.wake_up()
        print(
            f"{returned / 2**20:.0f} MiB returned, which is {returned / (needs.resident_bytes + cache):.0%} of "
            f"{needs.resident_bytes / 2**20:.0f} MiB of weights and {cache / 2**20:.0f} MiB of cache. "
            f"Sleeping took {asleep_at - start:.2f} s, and waking {time.perf_counter() - asleep_at:.2f} s."
        )
        if llm.generate(prompts[0], params)[0].outputs[0].token_ids != before:
            raise SystemExit("The answer has changed.")


if __name__ == "__main__":
    main()
