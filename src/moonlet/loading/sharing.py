"""Plans the memory of a model that shares a machine with others.

A model that is alone takes as much cache as is useful. Here each gets a fixed size, whichever others are loaded, so
that its context does not depend on the order of requests.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.loading.hardware import Hardware, uses_gpu
from moonlet.loading.memory_plan import MemoryPlan, cache_bytes_for_one_context, working_bytes
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.placement import HOST_WORKING_BYTES, USEFUL_CONTEXT
from moonlet.loading.planner import Layout
from moonlet.weights.policy import ON_CPU, Policy

# Bytes by the kind of memory, "ram" or "gpu". Every model starts at the first GPU, so that one stands for all.
Footprint = Counter[str]

_MEDIA_CACHE_GB = 0.25
_PROCESS_BYTES = 2**29  # even the smallest model has a process with torch in it, and a tokenizer


@dataclass(frozen=True)
class MemoryShare:
    settings: EngineConfig  # with the sizes written in, so that loading plans the same
    plan: MemoryPlan
    footprint: Footprint
    cache_memory: str  # the kind of memory that holds the KV cache


def gpu_capacity(settings: EngineConfig) -> int:
    """This asks for the card's size without making a CUDA context, which would itself take memory there."""
    if not (uses_gpu(settings) and torch.cuda.is_available()):
        return 0
    return int(torch.cuda.get_device_properties(0).total_memory * settings.device.gpu_memory_utilization)


def plan_share(
    spec: ModelSpec, capacity: Footprint, extra_cache: Footprint, max_length: int | None = None
) -> MemoryShare:
    """Plans for a useful context, or the one that was asked for, and up to `extra_cache` more for other requests.

    `max_length` asks for that context, or for the model's own if that is shorter.
    This raises the planner's error if the model would not fit the `capacity` even alone.
    """
    if max_length:
        spec = spec.changed(max_model_len=min(max_length, spec.estimate(Policy()).model_length))
    settings = spec.settings
    on_gpu = bool(capacity["gpu"]) and uses_gpu(settings)
    cache_memory = "gpu" if on_gpu else "ram"
    if settings.media.mm_processor_cache_gb == OPTIONS["mm_processor_cache_gb"].default:
        spec = spec.changed(mm_processor_cache_gb=_MEDIA_CACHE_GB)

    alone = Layout(spec, _hardware(capacity, on_gpu))
    takes_media = alone.ranks[0].encoder_bytes and not alone.ranks[0].is_text_encoder
    media_cache = int(spec.settings.media.mm_processor_cache_gb * 2**30) if takes_media else 0
    if media_cache:
        alone = Layout(spec, _hardware(capacity - Counter(ram=media_cache), on_gpu))
    plan = alone.check()

    changes: dict[str, object] = {}
    if plan.expert_cache:
        changes["expert_cache"] = plan.expert_cache
    if plan.cpu_layers and on_gpu:
        changes["n_cpu_moe"] = plan.cpu_layers
    if plan.cache_bytes and not settings.cache.kv_cache_memory_bytes:
        ranks_in_that_memory = 1 if on_gpu else settings.parallel.all_ranks
        length = settings.scheduler.max_model_len or min(plan.context_length, USEFUL_CONTEXT)
        least = max(cache_bytes_for_one_context(needs, length) for needs in alone.ranks)
        wanted = least + extra_cache[cache_memory] // ranks_in_that_memory
        changes["kv_cache_memory_bytes"] = min(max(each.cache_bytes for each in alone.plans), wanted)

    layout = alone.changed(**changes)
    footprint = _footprint(layout) + Counter(ram=media_cache)
    return MemoryShare(layout.spec.settings, layout.check(), footprint, cache_memory)


def _hardware(capacity: Footprint, on_gpu: bool) -> Hardware:
    if not on_gpu:
        return Hardware(gpus=0, memory=capacity["ram"])
    total = torch.cuda.get_device_properties(0).total_memory
    return Hardware(gpus=torch.cuda.device_count(), memory=total, free=capacity["gpu"], ram=capacity["ram"])


def _footprint(layout: Layout) -> Footprint:
    settings = layout.spec.settings
    at_home = [
        needs.resident_bytes + plan.cache_bytes + max(working_bytes(settings, needs), _PROCESS_BYTES)
        for needs, plan in zip(layout.placed, layout.plans, strict=True)
    ]
    if not layout.hardware.gpus:
        return Counter(ram=sum(at_home))
    beside_gpus = [
        HOST_WORKING_BYTES + settings.offloading_bytes + needs.bytes_at(ON_CPU) + needs.offload.cache_bytes
        for needs in layout.placed
    ]
    return Counter(gpu=max(at_home), ram=sum(beside_gpus))
