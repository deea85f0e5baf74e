"""What the kernels' tile sizes and instructions depend on."""

import contextlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

_TUNING_VERSION = 1


@dataclass(frozen=True)
class Tuning:
    """What only a measurement can settle. `benchmarks/gpu` leaves better values for its card."""

    decode_rows: int = 64  # of a matrix, that one program multiplies with a few tokens
    decode_depth: int = 256  # the quantized inputs that it takes at a time; of floats, half as many
    decode_stages: int = 4
    product_waves: int = 2  # a product is split until each processor has this many programs
    attention_waves: int = 4


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # as compilers call it: sm_90, gfx942
    processors: int
    shared_bytes: int  # that one program may use
    tuning: Tuning = field(default_factory=Tuning)

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls("Triton's interpreter", "sm_90", 1, 2**18)
        if "TRITON_HOME" not in os.environ:  # beside the models, so that a container's one volume keeps both
            os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
        import triton  # The floor uses this module too, and runs where Triton is missing.

        driver = triton.runtime.driver.active
        name = torch.cuda.get_device_name(device)
        found = driver.utils.get_device_properties(device.index)
        target = driver.get_current_target()
        architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
        return cls(name, architecture, found["multiprocessor_count"], found["max_shared_mem"], _saved_tuning(name))

    @property
    def amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def ptx(self) -> bool:
        """Whether a kernel may hold NVIDIA's assembly."""
        import triton

        return not (self.amd or triton.knobs.runtime.interpret)

    @property
    def adjacent_pairs(self) -> int:
        """How many pairs of neighbouring inputs a thread hands to the tensor cores. A wrong number only costs time."""
        return {"sm_90": 1, "sm_100": 1, "sm_103": 1, "gfx950": 4}.get(self.architecture, 2)

    def stages(self, stage_bytes: int, fixed_bytes: int = 0, most: int = 3) -> int:
        """How many rounds of a loop's loads to have in flight. AMD's pipeliner is made for two."""
        return max(1, min(2 if self.amd else most, (self.shared_bytes - fixed_bytes) // stage_bytes))

    def save_tuning(self) -> Path:
        path = _tuning_path(self.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": _TUNING_VERSION, "tuning": asdict(self.tuning)}))
        return path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moonlet" / "gpu"


def _tuning_path(name: str) -> Path:
    return cache_folder() / (re.sub(r"\W+", "-", name) + ".json")


def _saved_tuning(name: str) -> Tuning:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(_tuning_path(name).read_text())
        if saved["version"] == _TUNING_VERSION:
            return Tuning(**saved["tuning"])
    return Tuning()


def power_of_two(size: int) -> int:
    """The least that is at least `size`. Every dimension of a Triton block must be one."""
    return 1 << max(size - 1, 0).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)
