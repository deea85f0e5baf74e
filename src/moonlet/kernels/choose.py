"""Picks the fastest backend that works on this machine."""

import logging
import os
from collections.abc import Mapping

import torch

from moonlet.common.errors import LoadError
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import Library, usable_instruction_sets
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU, CPU_DEFAULT, EXACT, Ops, Precision
from moonlet.kernels.platform import Platform
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import self_test

log = logging.getLogger(__name__)


def choose_backend(
    wanted: str, precision: Precision, device: torch.device, threads: int, overrides: Mapping[str, str] | None = None
) -> Ops:
    """`wanted` is a value of --kernels. Only "auto" falls back to another backend, and says so."""
    gpu_kernels = Platform.of(device, wanted).gpu_kernels
    if overrides and (wanted in ("reference", "torch") or not gpu_kernels):
        raise LoadError("--kernel-override chooses between Triton's kernels and torch's, and Triton's are not in use.")
    if wanted == "reference":
        return Reference(precision, device)
    if wanted == "torch":
        return Floor(precision, device)
    try:
        return _triton(precision, device, overrides or {}) if gpu_kernels else _native(wanted, precision, threads)
    except LoadError as error:
        if wanted != "auto" or overrides:
            raise
        if gpu_kernels:
            log.warning(f"{error} torch's own kernels are used instead.")
            return Floor(precision, device)
        log.warning(f"{error} The slow reference kernels are used instead.")
        return Reference(precision, device)


def choose_beside_gpu(precision: Precision, threads: int) -> Ops:
    """The CPU's backend, for the experts of a model that has this precision on a GPU."""
    return choose_backend("auto", EXACT if precision.activations == torch.float32 else CPU_DEFAULT, CPU, threads)


def _triton(precision: Precision, device: torch.device, overrides: Mapping[str, str]) -> Ops:
    if not Platform(device).is_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise LoadError("The triton kernels need a GPU, or TRITON_INTERPRET=1 to be interpreted on a CPU.")
    try:
        from moonlet.kernels.gpu.backend import Triton

        ops = Triton(precision, device)
    except Exception as error:  # not installed, or it found no C compiler for its launcher
        raise LoadError(f"Triton did not start ({error}); it comes with torch's GPU builds, and needs gcc.") from None
    ops.start_checking(overrides)
    return ops


def _native(wanted: str, precision: Precision, threads: int) -> Ops:
    try:
        usable = usable_instruction_sets()
    except OSError as error:
        raise LoadError(f"The native kernels did not load ({error}); reinstall moonlet with a C++ compiler.") from None
    fault = f"This processor cannot run the {wanted} kernels; it has {', '.join(usable)}"

    for name in usable if wanted == "auto" else [name for name in usable if name == wanted]:
        try:
            ops = Native(Library(name), precision, threads)
        except OSError as error:
            fault = f"The {name} kernels did not load ({error})"
            continue
        failed = next((verdict for verdict in self_test(ops) if verdict.fault), None)
        if failed:
            fault = f"The {name} kernels failed the {failed.check} self-test ({failed.fault})"
            continue
        if name != usable[0] and wanted == "auto":
            log.warning(f"{fault}; using the {name} kernels.")
        return ops
    raise LoadError(f"{fault}.")
