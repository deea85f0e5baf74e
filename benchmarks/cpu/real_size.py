"""Kimi-VL or Qwen3-Omni at full size in int4, with random weights, through the Python API."""

import argparse
import random
import time
from collections import defaultdict

from PIL import Image

from benchmarks.cpu.shared_weights import share_weights
from benchmarks.machine import limits, processor, with_spread
from moonlet import LLM, Audio, SamplingParams, Token
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy


def sampled(tokens: int) -> SamplingParams:
    """Varied tokens, so that routing spreads over the experts."""
    return SamplingParams(max_tokens=tokens, temperature=1, top_k=-1, top_p=1, ignore_eos=True)


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode(llm: LLM) -> float:
    """Tokens a second."""
    stamps = [time.perf_counter() for event in llm.stream("Hello", sampled(49)) if isinstance(event, Token)]
    return (len(stamps) - 1) / (stamps[-1] - stamps[0])


def prefill(llm: LLM) -> float:
    """Tokens a second."""
    prompt = random.choices(range(100_000), k=1024)
    return len(prompt) / seconds(lambda: llm.generate(prompt, sampled(1)))


def image(llm: LLM) -> float:
    """Seconds to the first token."""
    content = [{"type": "image", "image": Image.effect_noise((640, 480), 50)}]
    return seconds(lambda: llm.chat([{"role": "user", "content": content}], sampled(1)))


def speech(llm: LLM) -> float:
    """Seconds of work for a second of speech, over the ten seconds after the first sound."""
    marks, heard = [], 0.0
    for event in llm.stream("Hello", sampled(2), voice=""):
        if isinstance(event, Audio):
            marks.append((time.perf_counter(), heard := heard + len(event.pcm) / 2 / event.sample_rate))
            if heard >= 10:
                break
    return (marks[-1][0] - marks[0][0]) / (heard - marks[0][1])


WORKLOADS = {work.__name__: work for work in (decode, prefill, image, speech)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config and tokenizer files are read")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill", "image"])
    parser.add_argument("--speech", action="store_true", help="add that workload")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shared", action="store_true", help="let the layers share weights, to need under 7 GiB")
    args = parser.parse_args()
    names, found = args.workloads + ["speech"] * args.speech, defaultdict(list)

    flags = {"load_format": "dummy", "quantization": "int4", "max_model_len": 2048, "speech": "speech" in names}
    settings = EngineConfig.from_flags(model=args.model, **flags)
    read_bytes = ModelSpec.of(settings).estimate(Policy.of(settings, gpu=False)).read_bytes
    if args.shared:
        share_weights()
    with LLM(args.model, speculative_config={"method": "none"}, **flags) as llm:
        for _ in range(args.rounds):  # in turns, since a shared host is quicker in one minute than in the next
            for name in names:
                found[name].append(WORKLOADS[name](llm))
                if name == "decode":
                    found["% of the memory limit"].append(100 * found[name][-1] * read_bytes / limits()["bytes"])
    print(processor())
    for name, values in found.items():
        print(f"{name:22} {with_spread(values)}")


if __name__ == "__main__":
    main()
