"""Granite on two ranks: what each holds, and what compressing their sums costs in perplexity."""

import psutil

from benchmarks.cpu.perplexity import GRANITE, perplexity
from moonlet import LLM


def resident() -> list[int]:
    """Of this process and its children, without the files that they map."""
    own = psutil.Process()
    return [(memory := process.memory_info()).rss - memory.shared for process in (own, *own.children())]


def main() -> None:
    [bare], first = resident(), None  # Python and torch, which every rank has
    for ranks, bits in (1, None), (2, None), (2, "int8"), (2, "int4"):
        with LLM(
            GRANITE, tensor_parallel_size=ranks, all_reduce_quantization=bits, max_model_len=1024, weight_cache=False
        ) as llm:
            held = ", ".join(f"{(size - bare) / 1e9:.2f}" for size in resident())
            value = perplexity(llm, GRANITE, chunks=6)
        first = first or value
        print(f"{ranks} ranks, {bits or 'exact'} sums: perplexity {value:.3f} {value / first - 1:+.2%}")
        if bits is None:  # later readings would include what the allocator has kept
            print(f"  resident: {held} GB")


if __name__ == "__main__":
    main()
