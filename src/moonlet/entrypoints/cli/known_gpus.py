"""The GPUs that `moonlet plan` knows by name."""

import re
from typing import NamedTuple


class GpuModel(NamedTuple):
    name: str
    memory: float  # in bytes
    bandwidth: float  # in bytes a second


# These are the makers' figures. Where a card comes in several forms, they are those of the fastest.
GPUS = [
    GpuModel("RTX3090", 24e9, 936e9),
    GpuModel("RTX4090", 24e9, 1008e9),
    GpuModel("RTX5090", 32e9, 1792e9),
    GpuModel("RTXPRO6000", 96e9, 1792e9),
    GpuModel("L4", 24e9, 300e9),
    GpuModel("A10", 24e9, 600e9),
    GpuModel("L40S", 48e9, 864e9),
    GpuModel("A100", 80e9, 2039e9),
    GpuModel("A100-40GB", 40e9, 1555e9),
    GpuModel("H100", 80e9, 3.35e12),
    GpuModel("H200", 141e9, 4.8e12),
    GpuModel("B200", 180e9, 8e12),
    GpuModel("MI300X", 192e9, 5.3e12),
    GpuModel("MI355X", 288e9, 8e12),
]


def gpu_named(text: str) -> GpuModel | None:
    """It also knows the long names that drivers give, such as `NVIDIA A100-SXM4-40GB`, and short ones such as `4090`.

    A size in the name is the card's memory, since many cards are sold with several.
    """
    name = re.sub(r"^(?=\d0\d0\b)", "RTX", text.upper())
    name = re.sub(r"\b(\d+) ?GB?\b", r"\1GB", name)
    words = re.findall(r"[A-Z0-9]+", name)
    if "LAPTOP" in words:  # Such a card has the name of a much larger one.
        return None
    runs = {"".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1)}
    named = [gpu for gpu in GPUS if runs.issuperset(gpu.name.split("-"))]
    gpu = max(named, key=lambda gpu: len(gpu.name), default=None)
    size = re.search(r"\b(\d+)GB\b", name)
    return gpu._replace(memory=int(size[1]) * 1e9) if gpu and size else gpu
