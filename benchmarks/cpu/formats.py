"""How fast the CPU kernels multiply each format of weights. The formats take turns, and the median round counts."""

import argparse
import statistics
import time
from dataclasses import replace

import torch

from benchmarks.machine import THREADS
from fixtures import formats
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT4, INT5, Scatter, WeightFormat, for_rounded_activations
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.kernels.matrix import Matrix

SIDE, COUNT = 1024, 256  # of the matrices, which together outgrow the caches
TOKENS = 1, 4, 16, 128
FORMATS = {
    "16-bit": WeightFormat.floats(torch.bfloat16),
    "int4": for_rounded_activations(INT4),
    "int5": for_rounded_activations(INT5),
    **formats.FORMATS,
}


def sample(format: WeightFormat) -> Matrix:
    """Scattered groups are whole, as they are in a checkpoint."""
    if not format.quantized:
        return Matrix.of(torch.randn(SIDE, SIDE).bfloat16())
    if not (format.scatter and format.group_size):
        return formats.random_matrix(format, SIDE, SIDE)
    matrix = formats.random_matrix(replace(format, scatter=Scatter(SIDE // format.group_size, SIDE)), SIDE, SIDE)
    return replace(matrix, g_idx=(torch.randperm(SIDE)[None] // format.group_size).short())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()

    ops, weights, sizes = choose_backend("auto", CPU_DEFAULT, CPU, THREADS), {}, {}
    for name in args.formats:
        matrix = sample(FORMATS[name])
        weights[name] = ops.pack([matrix] * COUNT, COUNT)
        sizes[name] = matrix.spec().nbytes

    rows = {name: [name, f"{8 * size / SIDE**2:.2f}"] for name, size in sizes.items()}
    for tokens in TOKENS:
        heads, times = min(64, 512 // tokens), {name: [] for name in weights}
        x, out = torch.randn(2, tokens, heads, SIDE)
        for turn in range(args.rounds):
            for name, weight in weights.items():
                start = time.perf_counter()
                ops.linear(x, weight, out=out, first=turn * heads % COUNT)
                times[name].append(time.perf_counter() - start)
        for name, row in rows.items():
            row.append(f"{tokens * heads * SIDE**2 / statistics.median(times[name]) / 1e9:.0f}")

    print("Billions of products a second, by the tokens that meet a matrix:\n")
    for row in ["Format", "Bits a weight", *map(str, TOKENS)], ["---"] * (2 + len(TOKENS)), *rows.values():
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
