"""A model's settings in the shape of vLLM's config, as far as trainers read that."""

from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json

# Trainers compare their own rank with this. vLLM takes no higher one, and moonlet has no limit unless it is given one.
_HIGHEST_RANK = 512


def server_info(service: Service) -> Json:
    engine = service.engine
    settings = engine.settings
    lora = settings.lora
    lora_config = {
        "max_loras": lora.slots,
        "max_lora_rank": lora.max_lora_rank or _HIGHEST_RANK,
        "max_cpu_loras": lora.max_cpu_loras,
    }
    return {
        "model_config": {
            "model": settings.model.model,
            "served_model_name": service.names[0],
            "dtype": f"torch.{'bfloat16' if settings.model.dtype == 'auto' else settings.model.dtype}",
            "quantization": settings.model.quantization or engine.stored_quantization,
            "max_model_len": engine.memory.context_length,
            "max_logprobs": settings.sampling.max_logprobs,
            "logprobs_mode": settings.sampling.logprobs_mode,
            "return_sampling_mask": settings.sampling.return_sampling_mask,
            "enable_return_routed_experts": settings.sampling.enable_return_routed_experts,
        },
        "cache_config": {
            "block_size": engine.info.limits.page_size,
            "num_gpu_blocks": engine.info.limits.pages,
            "enable_prefix_caching": settings.cache.enable_prefix_caching,
        },
        "scheduler_config": {
            "max_num_seqs": engine.info.limits.sequences,
            "max_num_batched_tokens": engine.info.limits.tokens,
        },
        "parallel_config": {
            "tensor_parallel_size": settings.parallel.tensor_parallel_size,
            "pipeline_parallel_size": settings.parallel.pipeline_parallel_size,
            "data_parallel_size": settings.parallel.data_parallel_size,
        },
        "lora_config": lora_config if lora.enabled else None,
        "weight_transfer_config": None,
    }
