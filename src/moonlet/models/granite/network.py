"""A Llama decoder with routed experts and four fixed multipliers."""

from moonlet.kernels.interface import Routing
from moonlet.layers.attention import GQA
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mlp import GatedParts, MoE
from moonlet.models.common import decoder_config, heads_of
from moonlet.models.family import Network, Wanted
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader, Part


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.config
    hidden, width, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    residual_scale = config.get("residual_multiplier", 1.0)
    # A softmax over the chosen logits equals a softmax over all of them, normalized again.
    routing = Routing(config["num_experts_per_tok"], scale=residual_scale)

    def expert(index: int, share: slice) -> GatedParts:
        """Experts are stacked in two tensors. In the first, each has its gate rows and then its up rows."""
        shape, (start, stop, _) = (count, 2 * width, hidden), share.indices(width)
        return (
            Part("input_linear", shape, outputs=slice(start, stop), index=index),
            Part("input_linear", shape, outputs=slice(width + start, width + stop), index=index),
            Part("output_linear", (count, hidden, width), inputs=share, index=index),
        )

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        attention = GQA(
            block.at("self_attn"),
            hidden,
            heads_of(config),
            bias=config.get("attention_bias", False),
            scale=config.get("attention_multiplier", 1.0),
            residual_scale=residual_scale,
        )
        router = Part("router.layer", (count, hidden))
        return attention, MoE(block.at("block_sparse_moe"), router, width, expert, routing)

    scales = {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "logit_scale": 1 / config.get("logits_scaling", 1.0),
    }
    return Network(Decoder(load, decoder_config(config, **scales), layer))
