"""Decides whether a model pools, and refuses the settings that cannot work with that."""

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.models.family import EncoderFamily, Family
from moonlet.models.pooling.spec import PoolingSpec, pooling_spec
from moonlet.weights.checkpoint import Checkpoint


def checked_pooling(
    settings: EngineConfig, checkpoint: Checkpoint, family: Family | EncoderFamily
) -> PoolingSpec | None:
    """Returns None for a model that generates."""
    spec = pooling_spec(checkpoint, settings.model, isinstance(family, EncoderFamily))
    if spec is None:
        return None
    if isinstance(family, Family) and not family.can_pool:
        raise LoadError(
            f"{checkpoint.name} is to give embeddings or scores, which of the decoders only Qwen3 and Qwen3-VL can. "
            "With --runner generate it generates text."
        )
    if settings.speculative.speculative_config and settings.speculative.speculation(gpu=False):
        raise LoadError(f"--speculative-config cannot be used with {checkpoint.name}, which generates no text.")
    if spec.is_encoder:
        refuse_split_encoder(settings, checkpoint)
    return spec


def refuse_split_encoder(settings: EngineConfig, checkpoint: Checkpoint) -> None:
    if settings.parallel.ranks > 1 or settings.parallel.shares_experts:
        raise LoadError(
            f"{checkpoint.name} is an encoder, which cannot be split by --tensor-parallel-size, "
            "--pipeline-parallel-size or --enable-expert-parallel. --data-parallel-size runs several copies."
        )


def with_encoder_dtype(settings: EngineConfig) -> EngineConfig:
    """Encoders are published in float32. Their values are small, so float16 keeps three more bits than bfloat16."""
    return settings.with_flags(dtype="float16") if settings.model.dtype == "auto" else settings


def input_limit(settings: EngineConfig, spec: PoolingSpec | None, positions: int) -> int:
    """A pooling model may have been trained on fewer tokens than it has positions for. --max-model-len can use all."""
    if spec is None or settings.scheduler.max_model_len:
        return positions
    return min(positions, spec.max_length or positions)
