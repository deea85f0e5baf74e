"""Decides where a rank's experts go when its memory cannot hold them, and estimates what that costs."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.memory_plan import DoesNotFit, MemoryPlan, plan_memory, working_bytes
from moonlet.loading.needs import MemoryNeeds
from moonlet.weights.policy import ON_CPU, ON_DISK, Offload
from moonlet.weights.units import size

ASSUMED_BANDWIDTH = {"gpu": 1e12, "ram": 50e9, "disk": 2e9}  # bytes a second: a recent card, a desktop, an NVMe drive
USEFUL_CONTEXT = 16384  # room is kept for this many tokens, unless a length is asked for
HOST_WORKING_BYTES = 2**31  # the RAM that a GPU rank needs for itself
_EXPERT_CACHE_SHARE = 0.9  # of the RAM that is left, since the cache fills at once and the machine needs some too


def plan_rank(settings: EngineConfig, needs: MemoryNeeds, budget: int, host_budget: Callable[[], int]) -> MemoryPlan:
    """Offloads the experts that the flags name, and if the rest does not fit, as few more as make it fit.

    `host_budget` returns a GPU rank's share of the machine's RAM.
    """

    def plan_with(offload: Offload) -> MemoryPlan:
        return plan_memory(settings, _spill_to_disk(settings, needs.with_offload(offload), host_budget), budget)

    asked = _asked_offload(settings, needs)
    try:
        return plan_with(asked)
    except DoesNotFit:
        if not needs.expert_bytes:
            raise
        if needs.platform.is_gpu:
            excess = _fixed_bytes(settings, needs) + _context_bytes(settings, needs) - budget
            offload = asked._replace(cpu_layers=max(asked.cpu_layers, _layers_holding(needs, excess)))
        elif asked.cache_bytes or _why_not_on_disk(settings, needs):
            raise
        else:
            offload = _all_experts_on_disk(settings, needs, budget)
    return plan_with(offload)


def token_seconds(settings: EngineConfig, ranks: Sequence[MemoryNeeds], bandwidth: float | None = None) -> float:
    """Returns the time to read the weights for one token, if all experts are equally likely to be chosen.

    The GPUs of a pipeline stage read at the same time, and the stages in turn. Ranks share RAM and disk.
    `bandwidth` replaces the assumed figure for the memory that the model runs in.
    """
    read_bytes = dict.fromkeys(ASSUMED_BANDWIDTH, 0.0)
    for number, needs in enumerate(ranks):
        in_first_engine = number < settings.parallel.ranks
        for weight in needs.weights:
            is_shared_expert = settings.parallel.shares_experts and weight.layer is not None
            if in_first_engine or (is_shared_expert and weight.placement.memory != "gpu"):
                read_bytes[weight.placement.memory] += weight.read_bytes

    on_disk = sum(needs.bytes_at(ON_DISK) for needs in ranks)
    cached = sum(needs.offload.cache_bytes for needs in ranks)
    read_bytes["ram"] += read_bytes["disk"]  # an expert is multiplied from RAM, wherever it came from
    read_bytes["disk"] *= 1 - cached / max(1, on_disk)
    read_bytes["gpu"] /= settings.parallel.tensor_parallel_size

    bandwidths = dict(ASSUMED_BANDWIDTH)
    if bandwidth:
        bandwidths[ranks[0].home.memory] = bandwidth
    return sum(read_bytes[memory] / bandwidths[memory] for memory in read_bytes)


def describe_offload(settings: EngineConfig, ranks: Sequence[MemoryNeeds], bandwidth: float | None = None) -> str:
    """Returns a line on the rank that offloads the most, or an empty string if none offloads anything."""
    needs = max(ranks, key=lambda needs: needs.offloaded_bytes)
    if not needs.offloaded_bytes:
        return ""
    experts = f"{size(needs.offloaded_bytes)} of experts"
    if len(ranks) > 1:
        experts += " on a rank"

    facts = []
    assumptions = []
    if needs.platform.gpu_kernels:
        offloaded_layers = sum(map(bool, needs.expert_bytes[: needs.offload.cpu_layers]))
        moe_layers = sum(map(bool, needs.expert_bytes))
        experts += f", those of {offloaded_layers} of {moe_layers} layers,"
        facts.append("run on the CPU")
        assumptions.append(f"RAM reads {ASSUMED_BANDWIDTH['ram'] / 1e9:.0f} GB/s")
    if needs.offload.cache_bytes:
        facts.append(f"are read from disk, with {size(needs.offload.cache_bytes)} kept in RAM")
        assumptions.append(f"the disk reads {ASSUMED_BANDWIDTH['disk'] / 1e9:.0f} GB/s")
    speed = float(f"{1 / token_seconds(settings, ranks, bandwidth):.2g}")  # rounded to two significant digits
    ceiling = f"a ceiling of {speed:,g} tokens a second"
    return f"{experts} {' and '.join(facts)}: {ceiling}, if {' and '.join(assumptions)}."


def _asked_offload(settings: EngineConfig, needs: MemoryNeeds) -> Offload:
    flags = settings.offload
    all_layers = len(needs.expert_bytes)
    if not needs.platform.gpu_kernels:
        layers = 0
    elif flags.cpu_moe:
        layers = all_layers
    else:
        layers = max(flags.n_cpu_moe, _layers_holding(needs, flags.cpu_offload_gb * 2**30))
    if not flags.expert_cache:
        return Offload(layers)

    if reason := _why_not_on_disk(settings, needs):
        raise LoadError(f"--expert-cache cannot be used {reason}.")
    layers = layers or all_layers
    cache_holds_all = flags.expert_cache >= sum(needs.expert_bytes[:layers])
    return Offload(layers, cache_bytes=0 if cache_holds_all else flags.expert_cache)


def _all_experts_on_disk(settings: EngineConfig, needs: MemoryNeeds, budget: int) -> Offload:
    """Divides what a CPU rank's other weights leave between the KV cache and the expert cache."""
    room = budget - _fixed_bytes(settings, needs) + sum(needs.expert_bytes)
    context = _context_bytes(settings, needs)
    if not (settings.scheduler.max_model_len or settings.cache.kv_cache_memory_bytes):
        context = min(2 * context, room // 2)  # by default a CPU's KV cache takes only half of what it is left
    return Offload(len(needs.expert_bytes), _expert_cache_bytes(needs, room - context))


def _spill_to_disk(settings: EngineConfig, needs: MemoryNeeds, host_budget: Callable[[], int]) -> MemoryNeeds:
    """If RAM cannot hold the experts that a GPU offloads, they go on to the disk."""
    if not needs.platform.is_gpu or not needs.offloaded_bytes:
        return needs
    room = host_budget() - HOST_WORKING_BYTES - settings.offloading_bytes
    wanted = needs.offload.cache_bytes or needs.bytes_at(ON_CPU)
    if wanted <= room:
        return needs
    if needs.offload.cache_bytes or _why_not_on_disk(settings, needs) or room <= 0:
        raise DoesNotFit(f"The experts need {size(wanted)} of RAM and {size(max(room, 0))} is available.")
    return needs.with_offload(needs.offload._replace(cache_bytes=_expert_cache_bytes(needs, room)))


def _why_not_on_disk(settings: EngineConfig, needs: MemoryNeeds) -> str | None:
    if not settings.model.weight_cache:
        return "with --no-weight-cache, since experts are read from the packed weights"
    if settings.device.kernels == "reference" and needs.home == ON_CPU:
        return "with --kernels reference, which keep no packed weights"
    if settings.parallel.shares_experts:
        return "with --data-parallel-size and --enable-expert-parallel, where one failed read would end all engines"
    return None


def _layers_holding(needs: MemoryNeeds, nbytes: float) -> int:
    """Returns how many layers, from the first, it takes for their experts to reach this size. At most it is all."""
    bytes_before_each_layer = accumulate(needs.expert_bytes[:-1], initial=0)
    return sum(before < nbytes for before in bytes_before_each_layer)


def _expert_cache_bytes(needs: MemoryNeeds, room: int) -> int:
    """The cache holds at least one expert of the largest kind."""
    expert_sizes = [
        weight.nbytes // weight.entry.records for weight in needs.weights if weight.entry and weight.layer is not None
    ]
    return max(int(_EXPERT_CACHE_SHARE * room), *expert_sizes)


def _fixed_bytes(settings: EngineConfig, needs: MemoryNeeds) -> int:
    return needs.resident_bytes + working_bytes(settings, needs)


def _context_bytes(settings: EngineConfig, needs: MemoryNeeds) -> int:
    length = settings.scheduler.max_model_len or min(needs.model_length, USEFUL_CONTEXT)
    return settings.cache.kv_cache_memory_bytes or needs.sequence_bytes(length + 2 * PAGE_SIZE)
