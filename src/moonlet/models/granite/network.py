"""A Llama decoder with routed experts and four fixed multipliers."""

from moonlet.kernels.interface import Routing
from moonlet.layers.moe import MoE, stacked_experts
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.loader import Loader, Part


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = {"attention_multiplier": 1.0} | checkpoint.config
    scales = config.get("embedding_multiplier", 1.0), 1 / config.get("logits_scaling", 1.0)
    return Network(gqa_decoder(config, load, _moe, embedding_scale=scales[0], logit_scale=scales[1]))


def _moe(block: Loader, config: Config) -> MoE:
    hidden, width, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    # A softmax over the chosen logits equals a softmax over all of them, normalized again.
    routing = Routing(config["num_experts_per_tok"], scale=config.get("residual_multiplier", 1.0))
    experts = stacked_experts(hidden, width, count, "input_linear", "output_linear")
    return MoE(block.at("block_sparse_moe"), Part("router.layer", (count, hidden)), width, experts, routing)
