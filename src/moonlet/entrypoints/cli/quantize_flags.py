"""The flags and options of `moonlet quantize`."""

from collections.abc import Sequence
from dataclasses import dataclass

from moonlet.config.flag import Flag
from moonlet.config.flag_values import count


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    output: str | None = None
    text: Sequence[str] = ()
    calibration_tokens: int = 65536


QUANTIZE_FLAGS = [
    Flag(
        "--output -o", str, "The folder to make. The default is the model's name with `-int4`, in the current folder."
    ),
    Flag("--text", str, "Calibrate on these text files. Without them, the model writes its own text.", many=True),
    Flag("--calibration-tokens", count, "About how many tokens to calibrate on, if the text has as many."),
]
