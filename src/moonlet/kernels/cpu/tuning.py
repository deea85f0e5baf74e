"""Chooses how the products fetch their weights and which tiles they use, by a short measurement that is kept."""

import contextlib
import hashlib
import json
import logging
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import VARIANTS, CpuTuning
from moonlet.kernels.formats import INT4, INT8, for_rounded_activations
from moonlet.kernels.matrix import Matrix, MatrixSpec

log = logging.getLogger(__name__)

STREAMED_BYTES = 2**28  # more than the processor's caches hold

_OWN_INT4 = for_rounded_activations(INT4)
_SIDE = 1024
_ROUNDS = 5
_MARGIN = 0.97  # a smaller gain may be noise
_FETCHING = [CpuTuning(near, streams) for streams in (4, 2) for near in (8, 16, 32)]


def tune(ops: Native, folder: Path | None) -> CpuTuning:
    """Measures, unless the folder has the result for this processor, these kernels and this many threads."""
    machine = hashlib.sha256(ascii((_processor(), ops.name, ops.threads)).encode()).hexdigest()[:32]
    path = folder and folder / f"{machine}.tuning"
    tuning = path and _kept(path, ops.packer.version)
    if not tuning:
        tuning = measure(ops)
        with contextlib.suppress(OSError):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps({ops.packer.version: tuning}))
    return tuning if adopt(ops, tuning) else CpuTuning()


def adopt(ops: Native, tuning: CpuTuning) -> bool:
    """Only if the processor has the variant, and it gives the bits of the tiles that have passed the self-test."""
    ops.tune(CpuTuning())
    wanted = _products(ops)
    if not ops.tune(tuning):
        return False
    if torch.equal(_products(ops), wanted):
        return True
    log.warning(f"The {tuning.variant} tiles of the {ops.name} kernels failed their self-test, and are not used.")
    ops.tune(CpuTuning())
    return False


def measure(ops: Native) -> CpuTuning:
    """A decoded token decides how to fetch, and a prompt decides the tiles."""
    spec = MatrixSpec(_OWN_INT4, _SIDE, _SIDE)
    size = ops.packer.nbytes(spec)
    same_bytes = torch.full((STREAMED_BYTES // size, size), 0x3A, dtype=torch.uint8)  # two make an ordinary scale
    weight = ops.packer.weight(spec, same_bytes)
    x, out = torch.ones(2, 1, weight.count, _SIDE)
    fetching = _fastest(ops, _FETCHING, partial(ops.linear, x, weight, out=out))

    variants = [fetching._replace(variant=variant) for variant in VARIANTS]
    candidates = [each for each in variants if adopt(ops, each)]
    if len(candidates) < 2:
        return fetching
    x, out = torch.ones(2, 96, min(weight.count, 2 * ops.threads), _SIDE)
    return _fastest(ops, candidates, partial(ops.linear, x, weight, out=out))


def _fastest(ops: Native, candidates: Sequence[CpuTuning], work: Callable[[], object]) -> CpuTuning:
    """They take turns. The first stays unless another is clearly faster."""
    seconds: dict[CpuTuning, list[float]] = {each: [] for each in candidates}
    for each in [*candidates] * _ROUNDS:
        ops.tune(each)
        start = time.perf_counter()
        work()
        seconds[each].append((time.perf_counter() - start) * (_MARGIN if each == candidates[0] else 1))
    return min(candidates, key=lambda each: statistics.median(seconds[each]))


def _products(ops: Native) -> Tensor:
    weights, x = torch.randn(2, 41, 128, generator=torch.Generator().manual_seed(0))
    matrices = *(ops.quantize(weights, format) for format in (INT4, INT8, _OWN_INT4)), Matrix.of(weights.half())
    stacks = [ops.pack([matrix], 1) for matrix in matrices]
    return torch.cat([ops.linear(x[:tokens], stack) for stack in stacks for tokens in (1, 12, 41)])


def _kept(path: Path, version: str) -> CpuTuning | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        kept = CpuTuning(*json.loads(path.read_bytes())[version])
        known = (each._replace(variant=variant) for each in _FETCHING for variant in VARIANTS)
        return next((each for each in known if each == kept), None)
    return None


def _processor() -> list[str]:
    with contextlib.suppress(OSError):
        names = re.findall(r"^(?:model|cpu family|CPU part).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return sorted(set(names))
    return [platform.processor()]
