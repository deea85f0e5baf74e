"""Checks and times moonlet on one 80 GB GPU, and prints one table.

    python benchmarks/gpu.py

It runs from the checkout, with no network and nothing built or installed but torch, Triton, safetensors, tokenizers,
tiktoken, Jinja2, Pillow and transformers. Weights are random. With --rehearse it goes through the same steps at toy
sizes on a CPU, where its times mean nothing.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARTS = "kernels", "miniatures", "ops", "models"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    sys.path[:1] = [str(ROOT)] + [str(ROOT / "src")] * (not args.rehearse)
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "TRITON_INTERPRET": str(int(args.rehearse)),
    }

    import torch

    from benchmarks import gpu_models, gpu_ops

    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse runs without one.")
    started, bench, failed = time.monotonic(), gpu_ops.Bench(args.rehearse), False
    parts = {"kernels": [gpu_ops.checks], "ops": [gpu_ops.experts, gpu_ops.attention]}
    parts |= {"miniatures": gpu_models.CHECKS, "models": gpu_models.TIMINGS}
    print(f"{bench.ops.card.name}, torch {torch.__version__}\n")
    print("| | moonlet | Of the limit | Beside it |\n|---|---|---|---|")
    for part in [gpu_ops.Bench.limits, *(part for name in args.parts for part in parts[name])]:
        try:
            for row in part(bench):
                failed |= "FAILED" in row[1]
                print("|", " | ".join([*row, "", ""][:4]), "|", flush=True)
        except Exception:  # time on a card is scarce, so the other parts still run
            traceback.print_exc()
            failed = True
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\n{time.monotonic() - started:.0f} s in all.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
