"""Kimi-VL or Qwen3-Omni at full size in int4, with random weights, through the Python API."""

import argparse
import random
import time

from PIL import Image

from benchmarks.machine import limits
from moonlet import LLM, Audio, SamplingParams, Token
from moonlet.kernels.interface import CPU_DEFAULT
from moonlet.loading.model_spec import ModelSpec
from moonlet.settings import Settings


def sampled(tokens: int) -> SamplingParams:
    """Varied tokens, so that routing spreads over the experts."""
    return SamplingParams(max_tokens=tokens, temperature=1, top_k=-1, top_p=1, ignore_eos=True)


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode_rate(llm: LLM) -> float:
    stamps = [time.perf_counter() for event in llm.stream("Hello", sampled(49)) if isinstance(event, Token)]
    return (len(stamps) - 1) / (stamps[-1] - stamps[0])


def real_time_factor(llm: LLM) -> float:
    """Seconds of work for a second of speech, once the text is done."""
    pieces = []
    for event in llm.stream("Hello", sampled(2), voice=""):
        if isinstance(event, Audio):
            pieces.append((time.perf_counter(), len(event.pcm) / 2 / event.sample_rate))
            if len(pieces) == 5:
                break
    return (pieces[-1][0] - pieces[0][0]) / sum(length for _, length in pieces[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config and tokenizer files are read")
    parser.add_argument("--speech", action="store_true")
    args = parser.parse_args()

    read_bytes = ModelSpec.of(Settings(model=args.model, quantization="int4")).estimate(CPU_DEFAULT).read_bytes
    with LLM(args.model, load_format="dummy", quantization="int4", max_model_len=2048, speech=args.speech) as llm:
        # In turns, since a shared host's memory is quicker in one minute than in the next.
        rate, limit = map(max, zip(*((decode_rate(llm), limits()["bytes"]) for _ in range(5)), strict=True))
        print(f"decode   {rate:.1f} tok/s, {rate * read_bytes / limit:.0%} of {limit / 1e9:.1f} GB/s", flush=True)
        prompt = random.Random(0).choices(range(100_000), k=1024)
        print(f"prefill  {1024 / seconds(lambda: llm.generate(prompt, sampled(1))):.0f} tok/s", flush=True)
        content = [{"type": "image", "image": Image.effect_noise((640, 480), 50)}]
        print(
            f"image    {seconds(lambda: llm.chat([{'role': 'user', 'content': content}], sampled(1))):.1f} s",
            flush=True,
        )
        if args.speech:
            print(f"speech   {real_time_factor(llm):.2f} s for each second")


if __name__ == "__main__":
    main()
