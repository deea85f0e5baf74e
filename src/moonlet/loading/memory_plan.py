"""Divides one rank's memory between the weights and the cache, before any weight is read."""

from dataclasses import dataclass

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.model_spec import MemoryNeeds
from moonlet.weights.policy import Offload
from moonlet.weights.units import size as size

_USUAL_CACHE = 4 * 2**30


class DoesNotFit(LoadError):
    pass


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    token_bytes: int  # of cache, over all layers
    pages: int
    context_length: int
    cpu_layers: int = 0
    expert_cache: int = 0

    @property
    def offload(self) -> Offload:
        return Offload(self.cpu_layers, self.expert_cache)

    @property
    def cache_tokens(self) -> int:
        return self.pages * PAGE_SIZE

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.token_bytes


def working_bytes(settings: EngineConfig, needs: MemoryNeeds) -> int:
    """Activations, logits and encoder rows. A CPU can borrow for a rare large item, and a GPU cannot."""
    if needs.home.memory == "ram":
        return 2**30
    # The fixed part is for graphs, NCCL, sorting logits and expanded attention. A token of a step takes its float32
    # states a few times over, and a 16-bit row for each of up to eight experts.
    # With shared experts, each engine's 16-bit rows are also held as they come, as they go back and as they return.
    each = 48 + 6 * settings.parallel.data_parallel_size * settings.parallel.shares_experts
    return 3 * 2**30 + settings.scheduler.step_tokens(gpu=True) * needs.hidden * each + needs.encoder_bytes


def plan_memory(settings: EngineConfig, needs: MemoryNeeds, budget: int) -> MemoryPlan:
    """A GPU's cache takes all that is left. A CPU's is a limit, whose pages take memory only once they are used."""
    length, token_bytes = settings.scheduler.max_model_len or needs.model_length, needs.token_bytes
    gpu = needs.home.memory == "gpu"
    if length > needs.model_length:
        raise LoadError(
            f"--max-model-len {length:,} is more than the {needs.model_length:,} positions that the model has."
        )
    fixed = needs.held_bytes + working_bytes(settings, needs)
    if (room := budget - fixed) < 2 * PAGE_SIZE * token_bytes:
        each = " on a rank" if settings.parallel.all_ranks > 1 else ""
        raise DoesNotFit(f"The model needs {size(fixed)} of memory{each} and {size(max(budget, 0))} is available.")

    if gpu and (settings.cache.kv_cache_memory_bytes or 0) > room:
        raise LoadError(f"--kv-cache-memory-bytes is more than the {size(room)} that a GPU has left.")
    one_context = (length + PAGE_SIZE) * token_bytes
    # A full prefix cache stays resident, so by default half of a CPU's room is left to the rest of the machine.
    limit = room if settings.scheduler.max_model_len else room // 2
    usual = min(max(one_context, min(_USUAL_CACHE, one_context * settings.scheduler.max_num_seqs, room // 2)), limit)
    # A GPU's is no larger than all sequences together could fill twice.
    usual = min(room, 2 * one_context * settings.scheduler.max_num_seqs) if gpu else usual
    pages = (settings.cache.kv_cache_memory_bytes or usual) // (PAGE_SIZE * token_bytes)
    if (fitting := pages * PAGE_SIZE) < length and (settings.scheduler.max_model_len or not pages):
        raise DoesNotFit(
            f"A context of {length:,} tokens needs {size(length * token_bytes)} of cache and there is room for "
            f"{fitting:,}; lower --max-model-len or raise --kv-cache-memory-bytes."
        )
    return MemoryPlan(needs.held_bytes, token_bytes, pages, min(length, fitting), *needs.offload)
