"""Checks, tunes and times moonlet on one GPU, and writes a report to attach to a bug.

    python -m benchmarks.gpu

It runs from the checkout, with no network and nothing built or installed but torch, Triton, safetensors, tokenizers,
tiktoken, Jinja2, Pillow and transformers. Weights are random, and what the card has no room for is left out. With
--rehearse it goes through the same steps at toy sizes on a CPU, where its times mean nothing. `--parts layouts`
takes two GPUs.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARTS = "kernels", "miniatures", "tuning", "ops", "models", "offloading"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "layouts"], default=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    sys.path[:1] = [str(ROOT)] + [str(ROOT / "src")] * (not args.rehearse)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(sys.path),  # for the processes of other ranks
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "TRITON_INTERPRET": str(int(args.rehearse)),
    }

    import torch
    import triton

    from benchmarks.gpu import layouts, models, offloading, ops, tuning
    from moonlet.loading.memory_plan import DoesNotFit

    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse runs without one.")
    started, bench, failed = time.monotonic(), ops.Bench(args.rehearse), False
    parts = {"kernels": [ops.checks], "tuning": [tuning.tune], "ops": [ops.experts, ops.attention]}
    parts |= {"miniatures": models.CHECKS, "models": models.TIMINGS}
    parts |= {"offloading": [offloading.experts_on_cpu], "layouts": [layouts.layouts]}
    args.report.write_text("")

    def say(text: str) -> None:
        """At once, since a fault on the card may end the process."""
        print(text, flush=True)
        with args.report.open("a") as report:
            print(text, file=report)

    card, traces = bench.ops.stream.card, []
    say(f"{card.name} ({card.architecture}, {card.processors} processors, {card.shared_bytes:,} bytes shared)")
    say(f"torch {torch.__version__}, Triton {triton.__version__}, Python {sys.version.split()[0]}\n")
    say("| | moonlet | Of the limit | Beside it |\n|---|---|---|---|")
    for part in [ops.Bench.limits, *(part for name in args.parts for part in parts[name])]:
        name = " ".join([getattr(part, "func", part).__name__, *getattr(part, "args", ())])
        try:
            for row in part(bench):
                failed |= "FAILED" in row[1]
                say(f"| {' | '.join([*row, '', ''][:4])} |")
        except (torch.OutOfMemoryError, DoesNotFit):
            say(f"| The rest of {name} | does not fit this card | | |")
        except Exception:  # time on a card is scarce, so the other parts still run
            say(f"| The rest of {name} | FAILED, as told below | | |")
            traces.append(traceback.format_exc().replace(f"{ROOT}/", ""))
        gc.collect()
        torch.cuda.empty_cache()
    for trace in traces:
        say(f"\n```\n{trace}```")
    say(f"\n{time.monotonic() - started:.0f} s in all.")
    print(f"This is also in {args.report}.")
    return int(failed or bool(traces))


if __name__ == "__main__":
    sys.exit(main())
