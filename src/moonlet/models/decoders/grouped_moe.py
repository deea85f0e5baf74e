"""DeepSeek-V3's MLPs, which GLM shares: a few dense layers, and then groups of routed experts beside shared ones."""

from moonlet.kernels.interface import Routing, SwigluVariant
from moonlet.layers.decoder import MLP
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.models.decoders.config import TextConfig, required, supports_only
from moonlet.weights.config_schema import NonNegativeInt, PositiveFloat
from moonlet.weights.loader import Loader, Part


class GroupedMoeConfig(TextConfig, kw_only=True):
    n_routed_experts: NonNegativeInt = 0
    n_shared_experts: NonNegativeInt = 0
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: NonNegativeInt = 1
    n_group: NonNegativeInt = 1
    topk_group: NonNegativeInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    num_nextn_predict_layers: NonNegativeInt = 0

    @property
    def expert_width(self) -> int:
        return required(self.moe_intermediate_size, "moe_intermediate_size")

    def has_experts(self, layer: int) -> bool:
        if not self.n_routed_experts or layer < self.first_k_dense_replace:
            return False
        return layer % (self.moe_layer_freq or 1) == 0


def dense_or_grouped_moe(block: Loader, config: GroupedMoeConfig, layer: int) -> MLP:
    if config.has_experts(layer):
        return _moe(block.at("mlp"), config)
    return GatedMLP(block.at("mlp"), config.hidden_size, config.dense_width)


def _moe(load: Loader, config: GroupedMoeConfig) -> MLP:
    hidden = config.hidden_size
    routed = routed_experts(load, config, hidden)
    if not config.n_shared_experts:
        return routed
    return routed.beside(GatedMLP(load.at("shared_experts"), hidden, config.n_shared_experts * config.expert_width))


def routed_experts(load: Loader, config: GroupedMoeConfig, inputs: int, swiglu: SwigluVariant | None = None) -> MoE:
    """`inputs` is the width of what the experts take and give."""
    supports_only(config, scoring_func="sigmoid", topk_method="noaux_tc")
    routing = Routing(
        required(config.num_experts_per_tok, "num_experts_per_tok"),
        sigmoid=True,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    router = Part("gate", (config.n_routed_experts, config.hidden_size))
    router_bias = load.tensor("gate.e_score_correction_bias", config.n_routed_experts)
    width = config.expert_width
    return MoE(load, router, width, named_experts(inputs, width), routing, router_bias, swiglu=swiglu)
