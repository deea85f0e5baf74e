"""The parts of the GPU benchmark, and the program that runs them until one fails. `__main__` starts it."""

import gc
import importlib
import signal
import sys
import traceback
from pathlib import Path

# Each part is a module, a function of it, and the arguments that the function takes after the `Bench`.
PARTS = {
    "kernels": ("checks", "kernels"),
    "formats": ("checks", "formats"),
    "miniatures": ("models", "miniatures"),
    "tiers": ("models", "pages_in_and_out"),
    "tuning": ("tuning", "tune"),
    "ops": ("ops", "timings"),
    "kimi-vl": ("models", "timing", "Kimi-VL"),
    "kimi-vl-transformers": ("baselines", "with_transformers", "Kimi-VL"),
    "kimi-vl-vllm": ("baselines", "with_vllm", "Kimi-VL"),
    "qwen3-omni": ("models", "timing", "Qwen3-Omni"),
    "qwen3-omni-transformers": ("baselines", "with_transformers", "Qwen3-Omni"),
    "qwen3-omni-vllm": ("baselines", "with_vllm", "Qwen3-Omni"),
    "offloading": ("offloading", "experts_on_cpu"),
    "layouts": ("layouts", "layouts"),
}
DEFAULT_PARTS = [name for name in PARTS if name != "layouts"]
_COLUMNS = "What", "Result", "Implementation", "Of the limit"


class Report:
    """Each line is written at once, since a fault on the card may end the process."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def text(self) -> str:
        return self.path.read_text() if self.path.exists() else ""

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def row(self, *cells: str) -> None:
        padded = [*cells, *[""] * (len(_COLUMNS) - len(cells))]
        self.say(f"| {' | '.join(cell.replace('|', '/') for cell in padded)} |")


def run(report: Report, progress: Path, seconds: int, rehearsal: bool, parts: list[str]) -> None:
    """It adds a line to `progress` as each part begins."""
    import torch
    import triton

    from benchmarks.gpu.ops import Bench
    from moonlet.kernels.gpu.checks.faults import cause_of
    from moonlet.loading.memory_plan import DoesNotFit

    if not (rehearsal or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse runs without one.")
    bench = Bench(rehearsal)
    card = bench.card
    report.say(f"\n{card.name} ({card.architecture}, {card.processors} processors, {card.shared_bytes:,} bytes shared)")
    report.say(f"torch {torch.__version__}, Triton {triton.__version__}, Python {sys.version.split()[0]}\n")
    report.row(*_COLUMNS)
    report.row(*["---"] * len(_COLUMNS))
    for row in bench.limits():
        report.row(*row)

    for name in parts:
        with progress.open("a") as file:
            print(name, file=file)
        signal.alarm(seconds)  # With no handler this ends the process, even while it is stuck in the driver.
        module, function, *arguments = PARTS[name]
        try:
            for row in getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(bench, *arguments):
                report.row(*row)
        except (torch.OutOfMemoryError, DoesNotFit):
            report.row(f"The rest of {name}", "does not fit this card")
        except Exception as error:
            report.row(f"The rest of {name}", f"FAILED: {cause_of(error)}")
            report.say(f"\n```\n{traceback.format_exc().replace(f'{Path.cwd()}/', '')}```")
            return
        signal.alarm(0)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    run(Report(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1", sys.argv[5:])
