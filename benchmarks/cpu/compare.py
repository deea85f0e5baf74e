"""Measures moonlet against llama.cpp through HTTP, taking turns, and this machine's limits between the rounds.

GGUF is a folder of llama.cpp's conversions: granite-Q4_K_M.gguf, granite-Q4_0.gguf, granite-Q8_0.gguf,
granite-F16.gguf, smolvlm2-f16.gguf and mmproj-f16.gguf. For the busy workload, the limit is moonlet's speed just
before, without the busy process.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.cpu.perplexity import GRANITE
from benchmarks.cpu.workloads import IN_SECONDS, WORKLOADS
from benchmarks.machine import THREADS, Server, describe, launched, limits, moonlet, processor, with_spread

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# moonlet's arguments, llama.cpp's files, and the workloads. Without arguments, moonlet serves the same file.
ROWS = {
    "int4": (
        [GRANITE, "--quantization", "int4"],
        ["granite-Q4_0"],
        ["decode", "busy", "prefill", "batch", "steps", "agent"],
    ),
    "Q4_K_M": ([], ["granite-Q4_K_M"], ["decode", "prefill"]),
    "int8": ([GRANITE, "--quantization", "int8"], ["granite-Q8_0"], ["decode", "prefill", "steps"]),
    "16-bit": ([GRANITE], ["granite-F16"], ["decode", "prefill"]),
    "vision": ([SMOLVLM], ["smolvlm2-f16", "mmproj-f16"], ["image"]),
}

# Granite reads 302 M weights of experts for a token, 63 M of attention, 12.6 M of values and 50 M of the head.
# Under int4 it reads 1 M of the head again, in int8. Scales take 0.27 bits a weight in int4 and int5.
TOKEN_BYTES = {
    "int4": (352e6 * 4.27 + 63e6 * 5.27 + 13.6e6 * 8.5) / 8,
    "int8": 416e6 * 8.5 / 8 + 12.6e6 * 2,
    "16-bit": 429e6 * 2,
}
# For a token in a prompt of 1,024, by the arithmetic that does them. Attention's own products are in 16 bits.
TOKEN_OPERATIONS = {
    "int4": {"int4": 730e6, "int8": 25e6, "16-bit": 50e6},
    "int8": {"int8": 730e6, "16-bit": 75e6},
    "16-bit": {"16-bit": 805e6},
}


def least_seconds(row: str, workload: str, found: dict[str, float]) -> float:
    """For one token at the machine's limits, or 0 if that is not known."""
    if workload == "decode":
        return TOKEN_BYTES.get(row, 0) / found["bytes"]
    operations = TOKEN_OPERATIONS.get(row, {}) if workload == "prefill" else {}
    return sum(count / found[kind] for kind, count in operations.items())


def show(row: str, name: str, pairs: Sequence[Sequence[float]], seconds: bool, shares: Sequence[float] = ()) -> None:
    ratios = [theirs / ours if seconds else ours / theirs for ours, theirs in pairs]
    cells = [row, name, *(f"{median(each):.3g}" for each in zip(*pairs, strict=True)), with_spread(ratios, ".2f")]
    print("|", " | ".join([*cells, f"{median(shares):.0%}" if any(shares) else ""]), "|", flush=True)


def started(command: list[str]) -> Server:
    with launched(command) as server:
        return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", metavar="LLAMA_SERVER")
    parser.add_argument("gguf", metavar="GGUF", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3, help="of each workload, and three times as many of decode")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "start"], default=[*WORKLOADS, "start"])
    args = parser.parse_args()

    print(f"{processor()}\n\n| | Workload | moonlet | llama.cpp | Times as fast | Share of the limit |\n{'|---' * 6}|")
    readings = [limits()]
    for row in args.rows:
        arguments, files, workloads = ROWS[row]
        own = moonlet(*arguments or [str(args.gguf / f"{files[0]}.gguf")])
        peer = [args.llama_server, "-a", "m", "-t", str(THREADS), "-fa", "on", "-np", "16", "-c", "8192", "-kvu"]
        for flag, name in zip(("-m", "--mmproj"), files, strict=False):
            peer += [flag, str(args.gguf / f"{name}.gguf")]
        with launched(own) as ours, launched(peer) as theirs:
            for name in (name for name in workloads if name in args.workloads):
                pairs, shares = [], []
                for _ in range(args.rounds * (3 if name == "decode" else 1)):  # those are short, and noisy
                    if name == "busy":
                        quiet = WORKLOADS["decode"](ours.client)
                    pairs.append([WORKLOADS[name](server.client) for server in (ours, theirs)])
                    if name == "busy":
                        shares.append(pairs[-1][0] / quiet)
                    elif least_seconds(row, name, readings[0]):
                        readings.append(limits())
                        shares.append(pairs[-1][0] * least_seconds(row, name, readings[-1]))
                show(row, f"{name}, {'s' if name in IN_SECONDS else 'tok/s'}", pairs, name in IN_SECONDS, shares)
            peaks = f"| {row} | peak GiB | {ours.peak_gib:.2f} | {theirs.peak_gib:.2f} | | |"
        if "start" in args.workloads:
            pairs = [[started(command).first_answer for command in (own, peer)] for _ in range(args.rounds)]
            show(row, "second start, s", pairs, seconds=True)
        print(peaks)
    print(f"\nLimits, by medians: {describe({key: median(each[key] for each in readings) for key in readings[0]})}")


if __name__ == "__main__":
    main()
