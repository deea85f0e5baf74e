"""Measures this machine's limits, and moonlet against llama.cpp through HTTP, taking turns.

GGUF is a folder of llama.cpp's conversions: granite-Q4_K_M.gguf, granite-Q4_0.gguf, granite-Q8_0.gguf,
granite-F16.gguf, smolvlm2-f16.gguf and mmproj-f16.gguf.
"""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.machine import THREADS, describe, launched, limits, moonlet
from benchmarks.perplexity import GRANITE
from benchmarks.workloads import IN_SECONDS, WORKLOADS

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# moonlet's arguments, llama.cpp's files, and the workloads. Without arguments, moonlet serves the same file.
ROWS = {
    "Q4_K_M": ([], ["granite-Q4_K_M"], ["decode", "prefill", "batch"]),
    "Q4_0": ([], ["granite-Q4_0"], ["decode", "prefill"]),
    "int4": ([GRANITE, "--quantization", "int4"], ["granite-Q4_0"], ["decode", "prefill", "batch", "agent"]),
    "int8": ([GRANITE, "--quantization", "int8"], ["granite-Q8_0"], ["decode", "prefill", "batch"]),
    "16-bit": ([GRANITE], ["granite-F16"], ["decode", "prefill"]),
    "vision": ([SMOLVLM], ["smolvlm2-f16", "mmproj-f16"], ["image"]),
}

# Granite reads 366 M weights of experts and attention for a token, 12.6 M of values and 50 M of the head.
# Under int4 it reads 1 M of the head again, in int8.
TOKEN_BYTES = {"int4": 416e6 * 4.5 / 8 + 13.6e6 * 8.5 / 8, "int8": 416e6 * 8.5 / 8 + 12.6e6 * 2, "16-bit": 429e6 * 2}
TOKEN_OPERATIONS = 0.81e9  # in a prompt of 1,024


def share_of_limit(row: str, workload: str, rate: float, found: dict[str, float]) -> str:
    if workload == "decode" and row in TOKEN_BYTES:
        return f"{rate * TOKEN_BYTES[row] / found['bytes']:.0%}"
    if workload == "prefill":
        return f"{rate * TOKEN_OPERATIONS / found[row if row == '16-bit' else 'int8']:.0%}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", metavar="LLAMA_SERVER")
    parser.add_argument("gguf", metavar="GGUF", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3, help="of each workload, and five times as many of decode")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()

    readings, results, starts = [limits()], [], []
    for row in args.rows:
        arguments, files, workloads = ROWS[row]
        arguments = arguments or [str(args.gguf / f"{files[0]}.gguf")]
        peer = [args.llama_server, "-a", "m", "-t", str(THREADS), "-fa", "on", "-np", "16", "-c", "8192", "-kvu"]
        for flag, name in zip(("-m", "--mmproj"), files, strict=False):
            peer += [flag, str(args.gguf / f"{name}.gguf")]
        with launched(moonlet(*arguments)):
            pass  # so that the start that counts is a warm one
        with launched(moonlet(*arguments)) as ours, launched(peer) as theirs:
            for name in (name for name in workloads if name in args.workloads):
                print(row, name, file=sys.stderr)
                # A decode round is short, and follows the memory's speed of that second.
                rounds = args.rounds * (5 if name == "decode" else 1)
                results.append(
                    (row, name, [[WORKLOADS[name](s.client) for s in (ours, theirs)] for _ in range(rounds)])
                )
            starts.append(f"| {row} | launch to answer, s | {ours.first_answer:.1f} | {theirs.first_answer:.1f} |")
            starts.append(f"| {row} | peak RSS, GiB | {ours.peak_gib:.2f} | {theirs.peak_gib:.2f} |")
    readings.append(limits())

    best = {key: max(reading[key] for reading in readings) for key in readings[0]}
    print(f"Before: {describe(readings[0])}\nAfter: {describe(readings[1])}\n")
    columns = (
        "",
        "workload",
        "moonlet's best",
        "llama.cpp's",
        "times as fast",
        "medians",
        "single rounds",
        "share of the limit",
    )
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for row, name, runs in results:
        unit, power = ("s", -1) if name in IN_SECONDS else ("tok/s", 1)
        a, b = map(min if name in IN_SECONDS else max, zip(*runs, strict=True))
        ratios = [(ours / theirs) ** power for ours, theirs in runs]
        c, d = map(statistics.median, zip(*runs, strict=True))
        medians = f"{c:.3g} and {d:.3g}: {(c / d) ** power:.2f}"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        share = share_of_limit(row, name, a, best)
        print(
            f"| {row} | {name}, {unit} | {a:.3g} | {b:.3g} | {(a / b) ** power:.2f} | {medians} | {spread} | {share} |"
        )
    print(*starts, sep="\n")


if __name__ == "__main__":
    main()
