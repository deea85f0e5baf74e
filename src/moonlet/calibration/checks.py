"""What `moonlet quantize` refuses before it downloads or writes anything."""

from moonlet.common.errors import LoadError
from moonlet.common.machine import available_memory
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.weights.hugging_face import HuggingFaceCheckpoint
from moonlet.weights.loader import WeightInfo
from moonlet.weights.policy import Policy, Role
from moonlet.weights.units import size

_NARROW_FORMATS = {"int2", "int3", "int4", "FP4"}
_HESSIAN_COPIES = 4  # Regularizing, transforming and factoring a Hessian each make one.

# Of the engine's options, these say which model is read and on how many threads.
_ALWAYS_TAKEN = {
    "model", "revision", "download_dir", "local_files_only", "hf_overrides", "load_format", "quantization", "runner",
    "threads",
}  # fmt: skip
# These say where and how the model runs while it writes its own text.
_TAKEN_FOR_WRITING = {
    "device", "kernels", "kernel_override", "gpu_memory_utilization", "enforce_eager", "engine_process",
    "batch_invariant", "speculative_config", "weight_cache", "weight_cache_dir", "cpu_moe", "n_cpu_moe",
    "cpu_offload_gb", "expert_cache", "tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel",
    "all_reduce_quantization", "master_port", "max_num_seqs", "max_num_batched_tokens", "kv_cache_dtype",
    "kv_cache_memory_bytes",
}  # fmt: skip


def check_flags(settings: EngineConfig, writes_text: bool) -> None:
    """The command line accepts all of the engine's flags, and most of them could change nothing here."""
    if settings.model.load_format == "dummy":
        raise LoadError("`moonlet quantize` needs real weights, and not --load-format dummy.")
    if settings.model.quantization not in (None, "int4"):
        raise LoadError(f"`moonlet quantize` makes int4, and not {settings.model.quantization}.")

    defaults = EngineConfig.from_flags(model=settings.model.model).flags()
    for option, value in settings.flags().items():
        is_true_anyway = (option, value) == ("device", "cpu")
        if value == defaults[option] or option in _ALWAYS_TAKEN or is_true_anyway:
            continue
        flag = flag_name(f"no_{option}" if defaults[option] is True else option)
        if option not in _TAKEN_FOR_WRITING:
            raise LoadError(f"`moonlet quantize` does not take {flag}; give it when you serve the result.")
        if not writes_text:
            raise LoadError(
                f"{flag} applies only while the model writes its own text, so it cannot be used with --text. "
                "Calibration itself runs on the CPU, one layer at a time."
            )


def check_model(spec: ModelSpec) -> None:
    name = spec.checkpoint.name
    if not isinstance(spec.checkpoint, HuggingFaceCheckpoint):
        raise LoadError(f"{name} is a GGUF file, and `moonlet quantize` needs the model in safetensors.")
    if spec.pooling:
        raise LoadError(f"`moonlet quantize` works only with models that generate, and {name} pools.")
    if spec.checkpoint.adapter:
        raise LoadError("`moonlet quantize` takes no LoRA adapter; merge it into the model, or serve it on the result.")
    stored = spec.estimate(Policy())
    if _NARROW_FORMATS & stored.bytes_by_format.keys():
        raise LoadError(f"{name} is already {stored.weight_formats}, and rounding it again would only lose more.")


def check_memory(stored: MemoryNeeds, rounded: MemoryNeeds, num_tokens: int) -> None:
    """Takes the whole model's needs as it is stored and in int4. It counts only what is sure to be held at once."""
    hidden_state_bytes = 4 * max(stored.row_width, stored.hidden_size)
    matrices = _matrices(rounded)
    for_tokens = num_tokens * (hidden_state_bytes + max(map(_expert_input_bytes, matrices)))
    # A layer's stored weights are dropped before its rounding begins.
    while_running = max(weight.nbytes for weight in _matrices(stored))
    while_rounding = max(weight.nbytes + _HESSIAN_COPIES * _hessian_bytes(weight) for weight in matrices)
    for_layer = max(while_running, while_rounding)

    available = available_memory()
    if for_layer + for_tokens > available:
        advice = " Give fewer --calibration-tokens." if for_layer < available else ""
        raise LoadError(
            f"Calibration needs at least {size(for_layer)} of RAM for one layer and {size(for_tokens)} for "
            f"{num_tokens:,} tokens, and {size(available)} is available.{advice}"
        )


def _matrices(needs: MemoryNeeds) -> list[WeightInfo]:
    """Leaves out those that are only copied. A layer's routed experts count as one."""
    return [weight for weight in needs.weights if weight.entry and not weight.role.stored_as_floats]


def _expert_input_bytes(weight: WeightInfo) -> int:
    """A token leaves one row of inputs, and a row of neurons for each expert that it chooses, all in 16 bits."""
    if weight.role is not Role.EXPERT:
        return 0
    assert weight.entry
    gate_up, down = weight.entry.specs
    num_chosen = round(weight.entry.records * weight.read_bytes / weight.nbytes)
    return 2 * (gate_up.inputs + num_chosen * down.inputs)


def _hessian_bytes(weight: WeightInfo) -> int:
    assert weight.entry
    return max((4 * spec.inputs**2 for spec in weight.entry.specs if spec.format.bits < 8), default=0)
