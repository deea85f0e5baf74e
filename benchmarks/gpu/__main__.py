"""Checks, tunes and times moonlet on one GPU, and writes a report to attach to a bug.

    python -m benchmarks.gpu [--parts PART ...]

It runs from the checkout, with no network and nothing built. It needs torch, Triton, transformers, tiktoken, Pillow and
msgspec. Weights are random, and what the card has no room for is left out. A part that fails, crashes or runs out of
time costs only its own rows. With --rehearse it goes through the same steps at toy sizes on a CPU, where its times mean
nothing. `--parts layouts` takes two GPUs.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import DEFAULT_PARTS, PARTS, Report

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=DEFAULT_PARTS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--append", action="store_true", help="add to the report of an earlier run")
    parser.add_argument("--seconds", type=int, default=540, help="the most that one part may take (default: 540)")
    options = parser.parse_args()
    started = time.monotonic()
    report = Report(options.report.resolve())
    earlier = report.text() if options.append else ""
    report.path.write_text(earlier)

    # A fault on a card spoils every later call of its process, so the parts after a failed one get a new process.
    remaining = list(options.parts)
    while remaining:
        begun, status = _run_in_process(remaining, options, report)
        if status and not begun:
            return status
        if status:
            cause = f"took over {options.seconds} s" if status == -signal.SIGALRM else f"ended with status {status}"
            report.row(f"The rest of {remaining[begun - 1]}", f"FAILED: it {cause}")
        remaining = remaining[begun:]
    report.say(f"\n{time.monotonic() - started:.0f} s in all.\n")
    print(f"This is also in {options.report}.")
    return int("FAILED" in report.text().removeprefix(earlier))


def _run_in_process(parts: list[str], options: argparse.Namespace, report: Report) -> tuple[int, int]:
    """Returns how many of the parts were begun, and the process's status."""
    # A rehearsal uses the installed package, which has the CPU's kernels.
    paths = [ROOT] if options.rehearse else [ROOT, ROOT / "src"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "TRITON_INTERPRET": str(int(options.rehearse)),
    }
    if options.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.NamedTemporaryFile("r") as progress:
        arguments = report.path, progress.name, options.seconds, int(options.rehearse), *parts
        command = [sys.executable, "-m", "benchmarks.gpu.parts", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        try:
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its own children would go on holding the card.
                os.killpg(process.pid, signal.SIGKILL)
        return len(progress.readlines()), status


if __name__ == "__main__":
    sys.exit(main())
