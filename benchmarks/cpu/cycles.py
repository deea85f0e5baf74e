"""Counts the cycles of the products' inner loops with llvm-mca, for processors that are not at hand.

These are counts from LLVM's models and not timings. They assume that every load hits the L1 cache, and leave out all
that lies around the innermost loop. LLVM 19 or later has all the models. Arm needs aarch64-linux-gnu-g++.
"""

import argparse
import json
import re
import subprocess
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_suffix(".cpp")
ITERATIONS = 50


class Target(NamedTuple):
    compiler: str
    triple: str
    products: dict[str, str]  # the instruction that multiplies bytes, and the one for int16, with a gap for the sum


TARGETS = {
    "avx512_vnni": Target(
        "x86_64-linux-gnu-g++",
        "x86_64",
        {"bytes": "vpdpbusd %zmm0, %zmm0, %zmm{}", "shorts": "vpdpwssd %zmm0, %zmm0, %zmm{}"},
    ),
    "neon_dot": Target("aarch64-linux-gnu-g++", "aarch64", {"bytes": "sdot v{}.4s, v0.16b, v0.16b"}),
}
PROCESSORS = {  # LLVM's name for each, and the kernels that it runs
    "Zen 4": ("znver4", "avx512_vnni"),
    "Zen 5": ("znver5", "avx512_vnni"),
    "Sapphire Rapids": ("sapphirerapids", "avx512_vnni"),
    "Neoverse V2": ("neoverse-v2", "neon_dot"),
}


@cache
def assembly(instruction_set: str) -> str:
    sets = json.loads(files("moonlet.config").joinpath("instruction_sets.json").read_text())
    [flags] = [each["flags"].split() for each in sets if each["name"] == instruction_set]
    options = "-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-w", "-fPIC", "-S", "-o", "-"
    return subprocess.check_output([TARGETS[instruction_set].compiler, *flags, *options, SOURCE], text=True)


def inner_loop(function: str, product: str) -> list[str]:
    """The instructions of the shortest among the loops that have the most products."""
    lines = [line.strip() for line in function.splitlines()]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    loops = [lines[labels[line.split()[-1]] : end + 1] for end, line in enumerate(lines) if _jumps_to(line, labels)]
    loops = [[line for line in loop if line and line[0] not in ".#/"] for loop in loops]
    return max(loops, key=lambda loop: (count(loop, product), -len(loop)))


def _jumps_to(line: str, labels: dict[str, int]) -> bool:
    return bool(re.match(r"(j|b|cb|tb)\w*\s", line)) and line.split()[-1] in labels


def count(loop: list[str], instruction: str) -> int:
    return sum(line.split()[0] == instruction for line in loop)


def cycles(llvm_mca: str, loop: list[str], triple: str, model: str) -> float:
    command = [llvm_mca, f"-mtriple={triple}", f"-mcpu={model}", f"-iterations={ITERATIONS}", "-json"]
    report = json.loads(subprocess.check_output(command, input="\n".join(loop), text=True))
    return report["CodeRegions"][0]["SummaryView"]["TotalCycles"] / ITERATIONS


@cache
def least_cycles(llvm_mca: str, instruction: str, triple: str, model: str) -> float:
    """For one such instruction, among so many that none waits for another."""
    loop = [instruction.format(index) for index in range(1, 16)] * 8
    return cycles(llvm_mca, loop, triple, model) / len(loop)


def share(llvm_mca: str, name: str, model: str, instruction_set: str) -> str:
    """Of a loop that does nothing but multiply. Empty if the instruction set has no such tile."""
    target = TARGETS[instruction_set]
    function = re.search(rf"^{name}:$(.*?)\.cfi_endproc", assembly(instruction_set), re.MULTILINE | re.DOTALL)
    if not function:
        return ""
    instruction = target.products[name.split("_")[0]]
    mnemonic = instruction.split()[0]
    loop = inner_loop(function[1], mnemonic)
    least = count(loop, mnemonic) * least_cycles(llvm_mca, instruction, target.triple, model)
    return f"{least / cycles(llvm_mca, loop, target.triple, model):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llvm-mca", default="llvm-mca")
    parser.add_argument("--processors", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    args = parser.parse_args()

    print("The share of each model's own peak, which is a loop of nothing but dot instructions:\n")
    print("| Tile |", " | ".join(args.processors), "|")
    print("|---" * (1 + len(args.processors)) + "|")
    for name, title in re.findall(r'^TILE\((\w+), "(.*?)"', SOURCE.read_text(), re.MULTILINE):
        cells = (share(args.llvm_mca, name, *PROCESSORS[each]) for each in args.processors)
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
