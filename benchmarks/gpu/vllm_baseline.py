"""Times vLLM on a decoder with random weights, as `models.py` times moonlet, and prints the seconds as JSON.

It is a program of its own, so that vLLM's workers and memory end with it.
"""

import json
import random
import sys
import time


def main(folder: str, context: int, tokens: int, long: int, steps: int, streams: int) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=long + steps, max_num_seqs=streams)

    def seconds(length: int, new: int, count: int = 1) -> float:
        prompts = [{"prompt_token_ids": random.choices(range(400), k=length)} for _ in range(count)]
        params, start = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True), time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start

    seconds(long, 8)
    decode = max(seconds(context, tokens + 1) - seconds(context, 1), 1e-9) / tokens
    print(f"\nSeconds: {json.dumps([decode, seconds(long, 1), seconds(long, steps, streams)])}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
