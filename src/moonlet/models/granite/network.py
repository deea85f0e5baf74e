"""A Llama decoder with routed experts and four fixed multipliers."""

from moonlet.kernels.interface import Routing
from moonlet.layers.moe import MoE, stacked_experts
from moonlet.models.decoders.config import required
from moonlet.models.decoders.gqa import GqaTextConfig, gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import PositiveFloat
from moonlet.weights.loader import Loader, Part


class GraniteConfig(GqaTextConfig, kw_only=True):
    attention_multiplier: PositiveFloat | None = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(GraniteConfig)
    decoder = gqa_decoder(
        config, load, _moe, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )
    return Network(decoder)


def _moe(block: Loader, config: GqaTextConfig) -> MoE:
    hidden = config.hidden_size
    width = config.dense_width
    count = required(config.num_local_experts, "num_local_experts")
    # Granite takes a softmax over the chosen logits. That equals a softmax over all of them, normalized again.
    routing = Routing(config.top_k, scale=config.residual_multiplier)
    experts = stacked_experts(hidden, width, count, "input_linear", "output_linear")
    return MoE(block.at("block_sparse_moe"), Part("router.layer", (count, hidden)), width, experts, routing)
