"""Loads a text encoder. It has one rank and no cache, so this is a short form of `load.py`."""

import logging
from contextlib import nullcontext
from typing import NamedTuple

from moonlet.distributed.process_rank import ProcessRank
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.platform import Platform
from moonlet.loading.hardware import device_of
from moonlet.loading.load import claim_processors, hardware_of, plan_rank_memory
from moonlet.loading.memory_plan import MemoryPlan
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.progress import Progress
from moonlet.loading.weight_cache import open_store, tune_kernels
from moonlet.weights.loader import Loader, WeightInfo
from moonlet.weights.policy import Policy
from moonlet.worker.encoder_runner import EncoderRunner

log = logging.getLogger(__name__)


class LoadedEncoder(NamedTuple):
    runner: EncoderRunner
    memory: MemoryPlan
    threads: int


def load_encoder(spec: ModelSpec, progress: Progress, process: ProcessRank) -> LoadedEncoder:
    """Call this on the thread that is to run the model."""
    assert spec.pooling
    settings = spec.settings
    platform = Platform.of(device_of(settings, process.slot, process.slots), settings.device.kernels)
    policy = Policy.of(settings, platform.is_gpu)
    threads = claim_processors(settings, process, platform)
    overrides = settings.device.kernel_overrides
    ops = choose_backend(settings.device.kernels, policy.precision, platform.device, threads, overrides)
    for notice in settings.without_effect(platform.gpu_kernels):
        log.warning(notice)

    source = spec.source(ops.device)
    needs = spec.survey(source, policy)
    memory = plan_rank_memory(settings, needs, hardware_of(ops.device, process), process, None)
    total_bytes = sum(weight.nbytes for weight in needs.weights)
    loaded_bytes = 0

    def report(weight: WeightInfo) -> None:
        nonlocal loaded_bytes
        loaded_bytes += weight.nbytes
        progress(loaded_bytes, total_bytes)

    tune_kernels(settings, needs, ops)
    with open_store(spec, process.number, needs, ops.packer) or nullcontext() as store:
        encoder = spec.build_encoder(Loader(source, policy, {policy.home.backend: ops}, store=store, report=report))
    progress(total_bytes, total_bytes)
    if not spec.has_dummy_weights:
        spec.checkpoint.files.mark_served()
    return LoadedEncoder(EncoderRunner(encoder, spec.pooling), memory, threads)
