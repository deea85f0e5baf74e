"""Divides memory between the weights and the cache, before any weight is read."""

import logging
from dataclasses import dataclass

from moonlet.errors import LoadError
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.settings import Settings

log = logging.getLogger(__name__)

_WORKING_MEMORY = 2**30  # activations, logits, encoder rows and decoded media
_USUAL_CACHE = 4 * 2**30


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    token_bytes: int  # of cache, over all layers
    pages: int
    context_length: int

    @property
    def cache_tokens(self) -> int:
        return self.pages * PAGE_SIZE

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.token_bytes


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def plan_memory(settings: Settings, weights: int, token_bytes: int, model_length: int, available: int) -> MemoryPlan:
    """The cache is a limit, not a cost: its pages take memory only once they are used."""
    length = settings.max_model_len or model_length
    if length > model_length:
        raise LoadError(f"--max-model-len {length:,} is more than the {model_length:,} positions that the model has.")
    room = available - weights - _WORKING_MEMORY
    if room < PAGE_SIZE * token_bytes:
        remedy = "a larger machine" if settings.quantization == "int4" else "--quantization int8 or int4"
        raise LoadError(
            f"The model needs {size(weights + _WORKING_MEMORY)} of memory and {size(available)} is free; try {remedy}."
        )

    one_context = (length + PAGE_SIZE) * token_bytes
    # A full prefix cache stays resident, so by default half of the room is left to the rest of the machine.
    limit = room if settings.max_model_len else room // 2
    usual = min(max(one_context, min(_USUAL_CACHE, one_context * settings.max_num_seqs, room // 2)), limit)
    pages = (settings.kv_cache_memory_bytes or usual) // (PAGE_SIZE * token_bytes)
    if (fitting := pages * PAGE_SIZE) < length:
        if settings.max_model_len or not pages:
            raise LoadError(
                f"A context of {length:,} tokens needs {size(length * token_bytes)} of cache and there is room for "
                f"{fitting:,}; lower --max-model-len or raise --kv-cache-memory-bytes."
            )
        log.warning(f"The context is {fitting:,} tokens and not the model's {length:,}: that is what the cache holds.")
    return MemoryPlan(weights, token_bytes, pages, min(length, fitting))
