"""What the host spends on a Kimi-K2.5 step that holds a prompt, on the first of 8 ranks, without a card.

The model has its real sizes on torch's `meta` device. A stub driver takes the kernels and graphs, and runs none.
The time is that of `Worker.execute` and `Worker.finish`.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from fixtures.gpu_offline import CARDS, Offline, Served
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.platform import Platform
from moonlet.worker.model_input import ModelInput
from moonlet.worker.model_runner import Capacity
from moonlet.worker.prompt_graphs import max_prompt_rows
from moonlet.worker.worker import Worker

CONTEXT = 8000
SEQUENCES = 256


def mixed_step(num_decoding: int, prompt_tokens: int) -> ModelInput:
    """Some sequences decode a token at the end of the context, and a new one brings its whole prompt and its pages."""
    starts = [*[CONTEXT - 1] * num_decoding, 0]
    stops = [*[CONTEXT] * num_decoding, prompt_tokens]
    new_pages = [(num_decoding, column, column) for column in range(-(-prompt_tokens // PAGE_SIZE))]
    num_rows = num_decoding + prompt_tokens
    positions = np.zeros((num_rows, 1), np.float32)
    return ModelInput(range(len(stops)), starts, stops, [1] * len(stops), new_pages, positions, [0] * num_rows)


def measure(served: Served, replay: bool, num_decoding: int, prompt_tokens: int) -> tuple[float, int]:
    """Returns the median CPU time of a step in milliseconds, and its launches. A graph is one launch."""
    stream = served.stream

    def launch_graph() -> None:
        stream.launches += 1

    def record(step: Callable[[], object]) -> Callable[[], object]:
        return launch_graph

    served.ops.capture = record
    prompt_rows = max_prompt_rows(Platform(torch.device("cuda"), gpu_kernels=True), 8192)
    worker = Worker(served.network, Capacity(2**12, SEQUENCES, 2**18, prompt_rows=prompt_rows), replay)
    step = mixed_step(num_decoding, prompt_tokens)
    pages = [(row, column, column) for row in range(num_decoding) for column in range(CONTEXT // PAGE_SIZE)]
    worker.execute(step._replace(new_pages=[*pages, *step.new_pages]))
    worker.finish()

    seconds = []
    for _ in range(21 if replay else 3):
        stream.launches = 0
        start = time.thread_time()
        worker.execute(step)
        worker.finish()
        seconds.append(time.thread_time() - start)
    return 1000 * statistics.median(seconds), stream.launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decoding", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=200)
    options = parser.parse_args()
    with torch.inference_mode():
        served = Served("Kimi-K2.5", Offline(CARDS["sm_90"]), layers=None, sequences=1)
        for name, replay in ("replayed", True), ("eager", False):
            milliseconds, launches = measure(served, replay, options.decoding, options.prompt)
            print(f"{name}: {milliseconds:.2f} ms, {launches} launches besides torch's own")


if __name__ == "__main__":
    main()
