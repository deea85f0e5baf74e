"""Divides one rank's memory between the weights and the KV cache, before any weight is read."""

from dataclasses import dataclass

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.needs import MemoryNeeds
from moonlet.weights.policy import Offload
from moonlet.weights.units import size

_GIB = 2**30
_USUAL_CPU_CACHE = 4 * _GIB
_CPU_WORKING_BYTES = _GIB  # this can be low, because a CPU can borrow memory for a rare large item
_TEXT_ENCODER_FIXED_BYTES = _GIB // 4  # for the tokenizer and the results
_GPU_FIXED_WORKING_BYTES = 3 * _GIB  # for CUDA graphs, NCCL, sorting logits and expanded attention


class DoesNotFit(LoadError):
    """The model, or the context that was asked for, needs more memory than there is."""


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    token_bytes: int  # the KV cache of one token, over all of the rank's layers
    pages: int
    context_length: int
    cpu_layers: int = 0  # the layers whose routed experts are offloaded
    expert_cache: int = 0  # the bytes of RAM for experts that are on disk
    weight_formats: str = ""  # the precision in use, as it is shown to the user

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
    """Returns the memory to keep free for activations, logits and encoder outputs."""
    if needs.is_text_encoder:
        return _TEXT_ENCODER_FIXED_BYTES + needs.encoder_bytes
    if not needs.platform.is_gpu:
        return _CPU_WORKING_BYTES
    # A token in a step takes its float32 hidden state a few times over, and a 16-bit row for each of up to 8 experts.
    bytes_per_element = 48
    if settings.parallel.shares_experts:
        # Every engine's 16-bit rows are also held three times: as they arrive, as they are sent back, and on return.
        bytes_per_element += 6 * settings.parallel.data_parallel_size
    activations = settings.scheduler.step_tokens(gpu=True) * needs.hidden_size * bytes_per_element
    return _GPU_FIXED_WORKING_BYTES + activations + needs.encoder_bytes


def plan_memory(settings: EngineConfig, needs: MemoryNeeds, budget: int) -> MemoryPlan:
    """A GPU's cache takes what is left. A CPU's is only a limit, since its pages take memory once they are used."""
    length = settings.scheduler.max_model_len or needs.model_length
    if length > needs.model_length:
        raise LoadError(
            f"--max-model-len {length:,} is more than the {needs.model_length:,} positions that the model has."
        )

    page_bytes = PAGE_SIZE * needs.token_bytes
    fixed = needs.resident_bytes + working_bytes(settings, needs)
    room = budget - fixed
    if room < 2 * page_bytes:
        where = " on a rank" if settings.parallel.all_ranks > 1 else ""
        raise DoesNotFit(f"The model needs {size(fixed)} of memory{where} and {size(max(budget, 0))} is available.")

    asked_bytes = settings.cache.kv_cache_memory_bytes
    if asked_bytes and needs.platform.is_gpu and asked_bytes > room:
        raise LoadError(f"--kv-cache-memory-bytes is more than the {size(room)} that a GPU has left.")
    formats = needs.weight_formats + (", computed in float32" if settings.model.dtype == "float32" else "")
    if needs.is_text_encoder:
        return MemoryPlan(needs.resident_bytes, token_bytes=0, pages=0, context_length=length, weight_formats=formats)
    pages = (asked_bytes or _default_cache_bytes(settings, needs, length, room)) // page_bytes
    cache_tokens = pages * PAGE_SIZE
    if cache_tokens < length and (settings.scheduler.max_model_len or not pages):
        raise DoesNotFit(
            f"A context of {length:,} tokens needs {size(length * needs.token_bytes)} of cache and there is room for "
            f"{cache_tokens:,}; lower --max-model-len or raise --kv-cache-memory-bytes."
        )
    return MemoryPlan(
        weight_bytes=needs.resident_bytes,
        token_bytes=needs.token_bytes,
        pages=pages,
        context_length=min(length, cache_tokens),
        cpu_layers=needs.offload.cpu_layers,
        expert_cache=needs.offload.cache_bytes,
        weight_formats=formats,
    )


def _default_cache_bytes(settings: EngineConfig, needs: MemoryNeeds, length: int, room: int) -> int:
    one_context = (length + PAGE_SIZE) * needs.token_bytes
    all_contexts = one_context * settings.scheduler.max_num_seqs
    if needs.platform.is_gpu:
        return min(room, 2 * all_contexts)
    # A full prefix cache stays resident, so half of the room is left to the rest of the machine,
    # unless a context that was asked for needs it.
    limit = room if settings.scheduler.max_model_len else room // 2
    wanted = max(one_context, min(_USUAL_CPU_CACHE, all_contexts, room // 2))
    return min(wanted, limit)
