"""What can be counted of the GPU path without a card.

    python -m benchmarks.gpu.counts [sm_90 ...]

The real models are made ready at their real widths, and their kernels are compiled for the cards that are named.
"""

import argparse
from collections.abc import Iterator

import triton

from benchmarks.gpu import host
from fixtures.gpu_facts import facts_of, launches_for_a_token, made_ready
from fixtures.gpu_offline import CARDS
from moonlet.kernels.gpu.task import FEW_TOKENS


def rows(architectures: list[str]) -> Iterator[tuple[str, str]]:
    for architecture in architectures:
        stream, late = made_ready(architecture)
        kernels = [facts_of(stream, task) for task in stream.tasks.values()]
        fitting = sum(kernel["shared"] <= stream.card.shared_bytes for kernel in kernels)
        yield f"{architecture}: kernels that fit its shared memory", f"{fitting} of {len(kernels)}"
        if architecture == "sm_90":
            yield "sm_90: kernels with the hazard", f"{sum(k['hazards'] > 0 for k in kernels)} of {len(kernels)}"
        yield f"{architecture}: kernels first compiled while serving", str(late)
        int4 = [kernel for kernel in kernels if kernel.get("bits") == 4 and kernel.get("instructions")]
        for name, few in ("decoding", True), ("larger tiles", False):
            if counts := [kernel["instructions"] for kernel in int4 if (kernel["tokens"] == FEW_TOKENS) == few]:
                yield (
                    f"{architecture}: instructions for each int4 weight, {name}",
                    f"{min(counts):.2f} to {max(counts):.2f}",
                )
    yield "Launches for a Kimi-K2.5 token, on each of 8 GPUs", str(launches_for_a_token())
    yield "Step message to a rank, 256 streams", f"{host.step_message_bytes() / 1000:.1f} kB"
    yield "Host time on the engine's thread, a step of 256 streams", f"{host.step_milliseconds()['engine']:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", metavar="|".join(CARDS), default=["sm_90"])
    architectures = parser.parse_args().architectures
    if unknown := set(architectures) - set(CARDS):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(CARDS)}")
    print(f"| Triton {triton.__version__} | |\n|---|---|")
    for row in rows(architectures):
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
