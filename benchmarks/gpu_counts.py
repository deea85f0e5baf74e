"""What can be counted of the GPU path without a card.

    python -m benchmarks.gpu_counts [sm_90 ...]

The real models are made ready at their real widths, and their kernels are compiled for the cards that are named.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import triton

from benchmarks import host
from benchmarks.gpu_code import disassembled, hazards, product_loop
from benchmarks.gpu_offline import CARDS, LAUNCH_LINES, Offline, Served
from moonlet.kernels.gpu.task import FEW_TOKENS, Task


def facts_of(stream: Offline, task: Task) -> dict[str, Any]:
    """Compiles it. A task that takes too much shared memory gets fewer stages, as on the card."""
    while (compiled := stream.compile(task)).metadata.shared > stream.card.shared_bytes and task.stages > 1:
        task = task._replace(stages=task.stages - 1)
    facts = {"kernel": task.kernel.__name__, "stages": task.stages, "shared": compiled.metadata.shared}
    if tile := getattr(task.constants, "T", None):
        facts |= {"tokens": tile.TOKENS, "bits": tile.F.BITS, "steps": tile.STEPS}
    if "cubin" in compiled.asm:
        listing = disassembled(compiled.asm["cubin"])
        loop = product_loop(listing)
        facts |= {"hazards": len(hazards(listing)), "tensor_cores": bool(loop), "spills": sum("STL" in x for x in loop)}
        facts["copies_ahead"] = any(instruction.startswith("LDGSTS") for instruction in loop)
        if tile:
            facts["instructions"] = len(loop) * 32 * task.warps / (tile.ROWS * tile.DEPTH)  # for each weight
    return facts


def made_ready(architecture: str) -> tuple[Offline, int]:
    """All the models' tasks, and how many more serving them then asked for."""
    stream, late = Offline(CARDS[architecture]), 0
    for name in LAUNCH_LINES:
        served = Served(name, own := Offline(stream.card))
        ready = len(own.tasks)
        served.serve()
        late += len(own.tasks) - ready
        stream.tasks |= own.tasks
    return stream, late


def launches_for_a_token() -> int:
    return Served("Kimi-K2.5", Offline(CARDS["sm_90"]), layers=None, sequences=1).launches_for_a_token()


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
