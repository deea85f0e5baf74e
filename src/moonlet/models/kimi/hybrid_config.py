"""The configs of Kimi-Linear and Kimi-K3. They have DeepSeek-V3's keys, some of them spelled differently."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, field

from moonlet.common.errors import LoadError
from moonlet.kernels.situ import Situ
from moonlet.layers.kda import KdaConfig
from moonlet.models.decoders.config import required
from moonlet.models.decoders.mla import MlaTextConfig
from moonlet.models.kimi.config import KimiConfig
from moonlet.weights.config_schema import JsonConfig, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


class LinearAttentionConfig(JsonConfig, kw_only=True):
    num_heads: PositiveInt
    head_dim: PositiveInt
    short_conv_kernel_size: PositiveInt = 4
    kda_layers: list[PositiveInt] = []  # Both lists count from 1.
    full_attn_layers: list[PositiveInt] = []
    gate_lower_bound: Annotated[float, Meta(lt=0, ge=-1e30)] | None = None
    use_full_rank_gate: bool = False


class KimiLinearConfig(MlaTextConfig, kw_only=True):
    n_routed_experts: NonNegativeInt = field(default=0, name="num_experts")
    n_shared_experts: NonNegativeInt = field(default=0, name="num_shared_experts")
    num_experts_per_tok: NonNegativeInt | None = field(default=None, name="num_experts_per_token")
    n_group: NonNegativeInt = field(default=1, name="num_expert_group")
    norm_topk_prob: bool = field(default=True, name="moe_renormalize")
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    first_k_dense_replace: NonNegativeInt = 1
    rms_norm_eps: NonNegativeFloat = 1e-5
    max_position_embeddings: PositiveInt = 2**20
    model_max_length: PositiveInt | None = None  # Kimi-Linear's name for it
    mla_use_nope: bool = True
    linear_attn_config: LinearAttentionConfig | None = None

    # transformers saves these, and `linear_attn_config` only if it was given one.
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    linear_num_heads: PositiveInt = 32
    linear_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    # These are K3's.
    mla_use_output_gate: bool = False
    attn_res_block_size: PositiveInt | None = None
    routed_expert_hidden_size: PositiveInt | None = None
    latent_moe_use_norm: bool = False
    activation_situ_beta: PositiveFloat | None = None
    activation_situ_linear_beta: PositiveFloat | None = None
    dsa_config: dict[str, object] | None = None  # K3.1's

    @property
    def context_length(self) -> int:
        return self.model_max_length or self.max_position_embeddings

    @property
    def kda(self) -> KdaConfig:
        linear = self.linear_attn_config or LinearAttentionConfig(
            num_heads=self.linear_num_heads,
            head_dim=self.linear_head_dim,
            short_conv_kernel_size=self.linear_conv_kernel_dim,
        )
        return KdaConfig(
            hidden=self.hidden_size,
            heads=linear.num_heads,
            head_width=linear.head_dim,
            taps=linear.short_conv_kernel_size,
            eps=self.rms_norm_eps,
            lower_bound=linear.gate_lower_bound,
            full_rank_gate=linear.use_full_rank_gate,
        )

    @property
    def situ(self) -> Situ:
        gate_bound = required(self.activation_situ_beta, "activation_situ_beta")
        return Situ(gate_bound, required(self.activation_situ_linear_beta, "activation_situ_linear_beta"))

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types is not None:
            return _of_layer(self.layer_types, layer, "layer_types") == "linear_attention"
        linear = required(self.linear_attn_config, "linear_attn_config")
        is_kda = layer + 1 in linear.kda_layers
        if is_kda == (layer + 1 in linear.full_attn_layers):
            raise LoadError(f"config.json must list layer {layer + 1} in either kda_layers or full_attn_layers.")
        return is_kda

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return super().has_experts(layer)
        return _of_layer(self.mlp_layer_types, layer, "mlp_layer_types") == "sparse"


class K3Config(KimiConfig, kw_only=True):
    text_config: KimiLinearConfig


def _of_layer(types: Sequence[str], layer: int, key: str) -> str:
    if layer >= len(types):
        raise LoadError(f"config.json has only {len(types)} {key}, which are fewer than its layers.")
    return types[layer]
