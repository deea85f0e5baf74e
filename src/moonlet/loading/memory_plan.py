"""Divides one rank's memory between the weights and the KV cache, before any weight is read."""

from dataclasses import dataclass

from moonlet.cache.layout import PLAIN, CacheLayout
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
_CACHE_PER_SLOT_BYTES = 3  # the states of running sequences take at most a third of the cache
_SNAPSHOTS_OF_A_CONTEXT = 3  # after the system text, the last header and the reply
_TENTATIVE_ROWS = 330  # about the most in a step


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
    layout: CacheLayout = PLAIN
    page_bytes: int = 0
    slots: int = 0  # if there are recurrent layers, this many sequences can run at once
    slot_bytes: int = 0

    @property
    def offload(self) -> Offload:
        return Offload(self.cpu_layers, self.expert_cache)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the pages hold, in sequences of the full context."""
        if self.layout.windows == (None,):
            return self.pages * PAGE_SIZE
        return self.pages * self.context_length // self.layout.pages_for(self.context_length, PAGE_SIZE)

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes + self.slots * self.slot_bytes


def working_bytes(settings: EngineConfig, needs: MemoryNeeds) -> int:
    """Returns the memory to keep free for activations, logits and encoder outputs."""
    if needs.is_text_encoder:
        return _TEXT_ENCODER_FIXED_BYTES + needs.encoder_bytes
    # Recurrent layers have a spare slot, room to stage a snapshot, and the inputs of a step's tentative rows.
    state_bytes = 2 * needs.cache.state_bytes + _TENTATIVE_ROWS * needs.cache.input_bytes
    if not needs.platform.is_gpu:
        return _CPU_WORKING_BYTES + state_bytes
    # A token in a step takes its float32 hidden state a few times over, and a 16-bit row for each of up to 8 experts.
    bytes_per_element = 48
    if settings.parallel.shares_experts:
        # Every engine's 16-bit rows are also held three times: as they arrive, as they are sent back, and on return.
        bytes_per_element += 6 * settings.parallel.data_parallel_size
    # The rest of a wider residual is float32. A pipeline holds it as it arrives, in the step and as it is sent.
    token_bytes = needs.hidden_size * bytes_per_element + 12 * max(0, needs.row_width - needs.hidden_size)
    activations = settings.scheduler.step_tokens(gpu=True) * token_bytes
    return _GPU_FIXED_WORKING_BYTES + activations + needs.encoder_bytes + state_bytes


def plan_memory(settings: EngineConfig, needs: MemoryNeeds, budget: int) -> MemoryPlan:
    """A GPU's cache takes what is left. A CPU's is only a limit, since its pages take memory once they are used."""
    length = settings.scheduler.max_model_len or needs.model_length
    if length > needs.model_length:
        raise LoadError(
            f"--max-model-len {length:,} is more than the {needs.model_length:,} positions that the model has."
        )

    fixed = needs.resident_bytes + working_bytes(settings, needs)
    room = budget - fixed
    if room < needs.sequence_bytes(2 * PAGE_SIZE):
        where = " on a rank" if settings.parallel.all_ranks > 1 else ""
        needed = size(fixed + needs.slot_bytes)
        raise DoesNotFit(f"The model needs {needed} of memory{where} and {size(max(budget, 0))} is available.")

    asked_bytes = settings.cache.kv_cache_memory_bytes
    if asked_bytes and needs.platform.is_gpu and asked_bytes > room:
        raise LoadError(f"--kv-cache-memory-bytes is more than the {size(room)} that a GPU has left.")
    formats = needs.weight_formats + (", computed in float32" if settings.model.dtype == "float32" else "")
    if needs.is_text_encoder:
        return MemoryPlan(needs.resident_bytes, token_bytes=0, pages=0, context_length=length, weight_formats=formats)
    cache_bytes = asked_bytes or _default_cache_bytes(settings, needs, length, room)
    slots = _num_slots(settings, needs, cache_bytes)
    pages = max(0, cache_bytes - slots * needs.slot_bytes) // needs.page_bytes
    context_length = needs.layout.max_length(pages, PAGE_SIZE, length)
    if context_length < length and (settings.scheduler.max_model_len or not context_length):
        raise DoesNotFit(
            f"A context of {length:,} tokens needs {size(needs.sequence_bytes(length))} of cache and there is room for "
            f"{context_length:,}; lower --max-model-len or raise --kv-cache-memory-bytes."
        )
    return MemoryPlan(
        weight_bytes=needs.resident_bytes,
        token_bytes=needs.token_bytes,
        pages=pages,
        context_length=context_length,
        cpu_layers=needs.offload.cpu_layers,
        expert_cache=needs.offload.cache_bytes,
        weight_formats=formats,
        layout=needs.layout,
        page_bytes=needs.page_bytes,
        slots=slots,
        slot_bytes=needs.slot_bytes,
    )


def _num_slots(settings: EngineConfig, needs: MemoryNeeds, cache_bytes: int) -> int:
    """Returns how many sequences get room for their states. A context that was asked for comes first."""
    if not needs.slot_bytes:
        return 0
    room = cache_bytes // _CACHE_PER_SLOT_BYTES
    if length := settings.scheduler.max_model_len:
        room = min(room, cache_bytes - needs.sequence_bytes(length) + needs.slot_bytes)
    return max(1, min(settings.scheduler.max_num_seqs, room // needs.slot_bytes))


def cache_bytes_for_one_context(needs: MemoryNeeds, length: int) -> int:
    """Returns a cache that holds one sequence of this length with its snapshots, after the slots' share."""
    snapshot_bytes = _SNAPSHOTS_OF_A_CONTEXT * needs.layout.snapshot_pages * needs.page_bytes
    one_context = needs.sequence_bytes(length + PAGE_SIZE) + snapshot_bytes
    if needs.slot_bytes:
        return one_context * _CACHE_PER_SLOT_BYTES // (_CACHE_PER_SLOT_BYTES - 1)
    return one_context


def _default_cache_bytes(settings: EngineConfig, needs: MemoryNeeds, length: int, room: int) -> int:
    one_context = cache_bytes_for_one_context(needs, length)
    # Pages that have left a window are still of use in the prefix cache, so they count here.
    all_contexts = max(one_context, (length + PAGE_SIZE) * needs.token_bytes) * settings.scheduler.max_num_seqs
    if needs.platform.is_gpu:
        return min(room, 2 * all_contexts)
    # A full prefix cache stays resident, so half of the room is left to the rest of the machine,
    # unless a context that was asked for needs it.
    limit = room if settings.scheduler.max_model_len else room // 2
    wanted = max(one_context, min(_USUAL_CPU_CACHE, all_contexts, room // 2))
    return min(wanted, max(limit, needs.sequence_bytes(PAGE_SIZE)))
