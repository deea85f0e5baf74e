"""The flags and options of `moonlet plan`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from moonlet.config.flag import Flag
from moonlet.entrypoints.cli.known_gpus import GPUS, GpuModel, gpu_named

_GPU_NAMES = ", ".join(gpu.name for gpu in GPUS)


class Devices(NamedTuple):
    number: int
    memory: int
    model: GpuModel | None = None


def quantity(text: str) -> int:
    """Reads bytes, or bytes a second. A bare number is in GB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])(I?)B?)?(?:/S)?", text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError("it must be a size, such as 32GB or 1.5TiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = {"M": 2, "G": 3, "T": 4}[prefix or "G"]
    return int(float(number) * base**power)


def devices(text: str) -> Devices:
    match = re.fullmatch(r"(?:([1-9]\d{0,2}) *[X×*] *)?(.+)", text.strip().upper())
    if not match:
        raise ValueError("it must be like 8x141GB or 8xH200")
    number, kind = match.groups()
    model = gpu_named(kind)
    is_card_name = not kind[0].isdigit() or re.fullmatch(r"\d0\d0", kind)  # A bare 3080 is no size.
    if is_card_name and not model:
        raise ValueError(f"it must be a size, as in 8x141GB, or one of {_GPU_NAMES}")
    return Devices(int(number or 1), int(model.memory) if model else quantity(kind), model)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    devices: Devices | None = None
    memory: int | None = None
    bandwidth: int | None = None


PLAN_FLAGS = [
    Flag(
        "--devices",
        devices,
        f"Plan for these GPUs instead of this machine, as in `8x141GB` or `8xH200`. The known names are {_GPU_NAMES}.",
    ),
    Flag(
        "--memory", quantity, "Plan for this much free RAM, as in `32GB`. Without `--devices`, the plan is for a CPU."
    ),
    Flag(
        "--bandwidth",
        quantity,
        "The memory bandwidth of one device, as in `200GB/s`. The ceiling on speed follows from it.",
    ),
]
