"""`moonlet quantize`."""

import shlex
import signal
from pathlib import Path

from moonlet.calibration.quantize import quantize
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.quantize_flags import QuantizeOptions
from moonlet.weights.units import size


def run(launch: LaunchLine[QuantizeOptions]) -> None:
    options = launch.options
    model_name = Path(launch.settings.model.model).absolute().name
    destination = Path(options.output or f"{model_name}-int4").expanduser().absolute()
    text_files = [Path(name).expanduser() for name in options.text]

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished folder is removed
    try:
        summary = quantize(launch.settings, destination, text_files, options.calibration_tokens)
    finally:
        signal.signal(signal.SIGTERM, before)

    print(f"{summary.num_calibrated:,} matrices were calibrated on {summary.num_tokens:,} tokens.")
    if summary.num_rare:
        print(f"{summary.num_rare:,} more keep plain rounding, because too few tokens reached their experts.")
    weight_bytes = sum(path.stat().st_size for path in destination.glob("*.safetensors"))
    print(f"The weights take {size(weight_bytes)}. To use them: moonlet serve {shlex.quote(str(destination))}")
