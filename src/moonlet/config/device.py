"""Where the model runs, and on which kernels."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moonlet.common.errors import LoadError
from moonlet.config.options import Options, hash_values, option

# The compiler's flags for each instruction set, fastest first. The build reads the same file.
INSTRUCTION_SETS: dict[str, str] = {
    each["name"]: each["flags"] for each in json.loads(Path(__file__).with_name("instruction_sets.json").read_bytes())
}
_KERNELS = ("auto", *INSTRUCTION_SETS, "triton", "torch", "reference")


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Options):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: str = field(default="auto", metadata={"choices": _KERNELS, "per_machine": True})
    kernel_override: str | None = option(None, per_machine=True)
    threads: int | None = option(None, minimum=1, per_machine=True)
    gpu_memory_utilization: float = option(0.92, per_machine=True)
    enforce_eager: bool = False
    engine_process: bool | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.gpu_memory_utilization <= 1:
            raise LoadError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        _parse_overrides(self.kernel_override)
        if self.device == "cuda" and not self.may_use_gpu:
            raise LoadError(f"--kernels {self.kernels} is for a CPU, and --device is cuda.")

    @property
    def may_use_gpu(self) -> bool:
        return self.kernels in ("auto", "triton", "torch", "reference")

    @property
    def kernel_overrides(self) -> dict[str, str]:
        """The implementation for each op that --kernel-override names. The backend knows which ops there are."""
        return _parse_overrides(self.kernel_override)

    def compute_hash(self) -> str:
        """Covers the options that change results once the backend has been chosen."""
        return hash_values(self.batch_invariant)


def _parse_overrides(text: str | None) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for item in [] if text is None else str(text).split(","):
        op, _, implementation = (part.strip() for part in item.partition("="))
        if not op or implementation not in ("triton", "torch"):
            raise LoadError(f"--kernel-override takes OP=torch or OP=triton, separated by commas, not {item!r}.")
        if overrides.setdefault(op, implementation) != implementation:
            raise LoadError(f"--kernel-override gives {op} to both torch and triton.")
    return overrides


@dataclass(frozen=True, kw_only=True)
class OffloadConfig(Options):
    """Which routed experts stay in CPU memory or on disk."""

    cpu_moe: bool = option(False, per_machine=True)
    n_cpu_moe: int = option(0, minimum=0, per_machine=True)
    cpu_offload_gb: float = option(0, minimum=0, per_machine=True)
    expert_cache: int | None = option(None, minimum=1, per_machine=True)

    @property
    def moves_experts(self) -> bool:
        return bool(self.cpu_moe or self.n_cpu_moe or self.cpu_offload_gb or self.expert_cache)
