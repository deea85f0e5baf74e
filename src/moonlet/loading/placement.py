"""Where a rank's experts go when its memory cannot hold them, and what that costs."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.memory_plan import DoesNotFit, MemoryPlan, plan_memory, working_bytes
from moonlet.loading.model_spec import MemoryNeeds
from moonlet.weights.policy import ON_CPU, ON_DISK, Offload
from moonlet.weights.units import size

ASSUMED_BANDWIDTH = {"gpu": 1e12, "ram": 50e9, "disk": 2e9}  # a recent card, a desktop, and an NVMe drive
_USEFUL_CONTEXT = 16384  # tokens for which room is kept, unless a length is asked for
_HOST_WORKING_BYTES = 2**31  # of a rank on a GPU
_TAKEN = 0.9  # of the RAM that is left. The cache of experts fills at once, and the machine needs some too


def plan_rank(settings: EngineConfig, needs: MemoryNeeds, budget: int, ram: Callable[[], int]) -> MemoryPlan:
    """As the flags say if that fits, and else with as few more experts moved as make it fit.

    `ram` gives the share of the machine's memory that a rank on a GPU has.
    """
    asked = _asked(settings, needs)
    try:
        return plan_memory(settings, _within(settings, needs.under(asked), ram), budget)
    except DoesNotFit:
        if not needs.expert_bytes:
            raise
        if needs.home.memory == "gpu":
            lacking = _fixed(settings, needs) + _context_bytes(settings, needs) - budget
            moved = asked._replace(cpu_layers=max(asked.cpu_layers, _layers_holding(needs, lacking)))
        elif asked.cache_bytes or _against_disk(settings, needs):
            raise
        else:
            room, context = budget - _fixed(settings, needs) + sum(needs.expert_bytes), _context_bytes(settings, needs)
            if not (
                settings.scheduler.max_model_len or settings.cache.kv_cache_memory_bytes
            ):  # a CPU's cache takes half of its room
                context = min(2 * context, room // 2)
            moved = Offload(len(needs.expert_bytes), _cache_in(needs, room - context))
    return plan_memory(settings, _within(settings, needs.under(moved), ram), budget)


def token_seconds(settings: EngineConfig, ranks: Sequence[MemoryNeeds], bandwidth: float | None = None) -> float:
    """To read what one token needs, if it is as likely to choose one expert as another.

    A stage's GPUs read at the same time, and the stages in turn. Ranks share the RAM and the disk of their machine.
    """
    home, read = ranks[0].home.memory, dict.fromkeys(ASSUMED_BANDWIDTH, 0.0)
    for number, needs in enumerate(ranks):
        for piece in needs.pieces:
            shared = settings.parallel.shares_experts and piece.layer is not None and piece.placement.memory != "gpu"
            read[piece.placement.memory] += piece.read * (number < settings.parallel.ranks or shared)
    on_disk, cached = sum(needs.bytes_at(ON_DISK) for needs in ranks), sum(n.offload.cache_bytes for n in ranks)
    read["ram"] += read["disk"]
    read["disk"] *= 1 - cached / max(1, on_disk)
    read["gpu"] /= settings.parallel.tensor_parallel_size
    rates = ASSUMED_BANDWIDTH | ({home: bandwidth} if bandwidth else {})
    return sum(read[memory] / rates[memory] for memory in read)


def described(settings: EngineConfig, ranks: Sequence[MemoryNeeds], bandwidth: float | None = None) -> str:
    """A line on the rank that moves most of its experts, or nothing if none does."""
    needs = max(ranks, key=lambda needs: needs.moved_bytes)
    if not needs.moved_bytes:
        return ""
    (layers, cache), each = needs.offload, " on a rank" * (len(ranks) > 1)
    what, rates = f"{size(needs.moved_bytes)} of experts{each}", []
    if needs.home.backend == "gpu":
        moved, every = (sum(map(bool, each)) for each in (needs.expert_bytes[:layers], needs.expert_bytes))
        what += f", those of {moved} of {every} layers, run on the CPU"
        what += " and" * bool(cache)
        rates.append(f"RAM reads {ASSUMED_BANDWIDTH['ram'] / 1e9:.0f} GB/s")
    if cache:
        what += f" are read from disk, with {size(cache)} kept in RAM"
        rates.append(f"the disk reads {ASSUMED_BANDWIDTH['disk'] / 1e9:.0f} GB/s")
    speed = float(f"{1 / token_seconds(settings, ranks, bandwidth):.2g}")
    return f"{what}: about {speed:,g} tokens a second, if {' and '.join(rates)}."


def _asked(settings: EngineConfig, needs: MemoryNeeds) -> Offload:
    every, layers = len(needs.expert_bytes), 0
    if needs.home.backend == "gpu":
        by_size = _layers_holding(needs, settings.offload.cpu_offload_gb * 2**30)
        layers = every if settings.offload.cpu_moe else max(settings.offload.n_cpu_moe, by_size)
    if not settings.offload.expert_cache:
        return Offload(layers)
    if reason := _against_disk(settings, needs):
        raise LoadError(f"--expert-cache cannot be used {reason}.")
    layers = layers or every
    return Offload(
        layers, settings.offload.expert_cache * (settings.offload.expert_cache < sum(needs.expert_bytes[:layers]))
    )


def _within(settings: EngineConfig, needs: MemoryNeeds, ram: Callable[[], int]) -> MemoryNeeds:
    """Beside a GPU, experts that RAM cannot hold go on to the disk."""
    if needs.home.memory != "gpu" or not needs.moved_bytes:
        return needs
    room = ram() - _HOST_WORKING_BYTES - settings.offloading_bytes
    wanted = needs.offload.cache_bytes or needs.bytes_at(ON_CPU)
    if wanted <= room:
        return needs
    if needs.offload.cache_bytes or _against_disk(settings, needs) or room <= 0:
        raise DoesNotFit(f"The experts need {size(wanted)} of RAM and {size(max(room, 0))} is available.")
    return needs.under(needs.offload._replace(cache_bytes=_cache_in(needs, room)))


def _against_disk(settings: EngineConfig, needs: MemoryNeeds) -> str | None:
    if not settings.model.weight_cache:
        return "with --no-weight-cache, since experts are read from the packed weights"
    if settings.device.kernels == "reference" and needs.home == ON_CPU:
        return "with --kernels reference, which keep no packed weights"
    if settings.parallel.shares_experts:
        return "with --data-parallel-size and --enable-expert-parallel, where one failed read would end all engines"
    return None


def _layers_holding(needs: MemoryNeeds, amount: float) -> int:
    """The fewest of the first layers whose experts take so much, or all."""
    return sum(held < amount for held in accumulate(needs.expert_bytes[:-1], initial=0))


def _cache_in(needs: MemoryNeeds, room: int) -> int:
    experts = (piece.held // piece.entry.records for piece in needs.pieces if piece.entry and piece.layer is not None)
    return max(int(_TAKEN * room), *experts)


def _fixed(settings: EngineConfig, needs: MemoryNeeds) -> int:
    return needs.held_bytes + working_bytes(settings, needs)


def _context_bytes(settings: EngineConfig, needs: MemoryNeeds) -> int:
    length = settings.scheduler.max_model_len or min(needs.model_length, _USEFUL_CONTEXT)
    return settings.cache.kv_cache_memory_bytes or (length + 2 * PAGE_SIZE) * needs.token_bytes
