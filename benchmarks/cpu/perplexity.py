"""Perplexity at each precision, against float32.

The text is Python's built-in help topics. As in `llama-perplexity -c 512 --chunks 6`, it is cut into
chunks of 512 tokens and the second half of each is scored.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from fixtures.replies import generate_reply
from moonlet import LLM, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.inputs.chat.tokenizer import JsonTokenizer
from moonlet.weights.opening import open_checkpoint

TEXT = "\n".join(topics.values())
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHUNK = 512
PRECISIONS = {
    "float32": {"dtype": "float32"},
    "16-bit": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}


def perplexity(llm: LLM, model: str, chunks: int) -> float:
    tokenizer = JsonTokenizer.from_json(open_checkpoint(EngineConfig.from_flags(model=model)).text("tokenizer.json"))
    tokens, losses = tokenizer.encode_text(TEXT), []
    for start in range(0, chunks * CHUNK, CHUNK):
        reply = generate_reply(llm, tokens[start : start + CHUNK], SamplingParams(max_tokens=1, prompt_logprobs=0))
        losses += [-logprobs.value for logprobs in reply.prompt_logprobs[CHUNK // 2 :]]
    return math.exp(statistics.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    args = parser.parse_args()

    first = None
    for name in args.precisions:
        with LLM(args.model, **PRECISIONS[name]) as llm:
            value = perplexity(llm, args.model, args.chunks)
        first = first or value
        print(f"{name:8} {value:.4f} {value / first - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
