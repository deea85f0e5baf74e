"""Kimi's decoder: latent attention, a few dense layers, then routed and shared experts."""

from torch import Tensor

from moonlet.kernels.interface import Routing
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mla import MLA, MLAConfig
from moonlet.layers.mlp import GatedMLP, MoE, named_experts
from moonlet.layers.rotary import Rotary
from moonlet.models.common import decoder_config, require
from moonlet.models.family import Network, Wanted
from moonlet.models.kimi.tower import MoonVit
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.loader import Loader, Part


class Experts:
    def __init__(self, load: Loader, config: Config) -> None:
        hidden, width, count = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
        routing = Routing(
            config["num_experts_per_tok"],
            sigmoid=True,
            normalize=config.get("norm_topk_prob", True),
            scale=config.get("routed_scaling_factor", 1.0),
            groups=config.get("n_group") or 1,
            top_groups=config.get("topk_group") or 1,
        )
        bias = load.tensor("gate.e_score_correction_bias", count)
        self.routed = MoE(load, Part("gate", (count, hidden)), width, named_experts(hidden, width), routing, bias)
        shared = config.get("n_shared_experts")
        self.shared = GatedMLP(load.at("shared_experts"), hidden, shared * width) if shared else None

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        self.routed(x, residual)
        if self.shared:
            self.shared(x, residual)


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.config["text_config"]
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", attention_bias=False, rope_interleave=True)
    rotary = Rotary.from_config(config, config["qk_rope_head_dim"])
    attention = MLAConfig(
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        q_lora_rank=config.get("q_lora_rank"),
        kv_lora_rank=config["kv_lora_rank"],
        qk_nope_dim=config["qk_nope_head_dim"],
        qk_rope_dim=config["qk_rope_head_dim"],
        v_head_dim=config["v_head_dim"],
        scale=(config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5 * rotary.score_gain,
    )

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        routed = index >= config.get("first_k_dense_replace", 0) and index % (config.get("moe_layer_freq") or 1) == 0
        at = block.at("mlp")
        mlp: MLP = Experts(at, config) if routed else GatedMLP(at, config["hidden_size"], config["intermediate_size"])
        return MLA(block.at("self_attn"), attention), mlp

    decoder = Decoder(load.at("language_model"), decoder_config(config, rotary=rotary), layer)
    if not (towers := wanted.towers(load, "vision_tower.", "mm_projector.", "multi_modal_projector.")):
        return Network(decoder)
    tower = MoonVit(checkpoint, towers)
    return Network(decoder, {"image": tower}, encoder_bytes=tower.working_bytes)
