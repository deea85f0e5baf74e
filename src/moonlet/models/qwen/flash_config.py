"""The config of Qwen3.8-Flash-Next."""

from dataclasses import replace
from typing import Literal

from moonlet.common.errors import LoadError
from moonlet.layers.delta_net import DeltaNetConfig
from moonlet.layers.hyper_connections import HyperConnections
from moonlet.layers.ngram_embedding import NgramConfig
from moonlet.layers.sparse_attention import IndexerConfig
from moonlet.models.qwen.config import QwenVisionConfig
from moonlet.models.qwen.hybrid_config import HybridTextConfig
from moonlet.weights.config_schema import JsonConfig, NonNegativeInt, PositiveInt

_LayerType = Literal["linear_attention", "full_attention", "indexed_attention"]  # The last two mean the same here.


class FlashTextConfig(HybridTextConfig, kw_only=True):
    output_gate_type: Literal["silu", "sigmoid"] | None = None  # type: ignore[assignment]
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]

    hc_count: PositiveInt = 4
    hc_lowrank: PositiveInt = 320

    indexer_n_heads: PositiveInt
    indexer_kv_heads: PositiveInt = 1
    indexer_head_dim: PositiveInt
    indexer_budget: PositiveInt
    indexer_compress_ratio: PositiveInt

    ple_layer_ids: list[PositiveInt] | None = None  # They count from 1.
    ple_embed_dim: PositiveInt | None = None
    ple_conv_kernel_size: PositiveInt = 4
    ngram_size: PositiveInt = 3
    heads_per_ngram: PositiveInt = 8
    ngram_vocab_size_base: PositiveInt = 20_000_000
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    @property
    def delta_net(self) -> DeltaNetConfig:
        return replace(super().delta_net, output_gate=self.output_gate_type or "silu")

    @property
    def streams(self) -> HyperConnections:
        return HyperConnections(
            count=self.hc_count, hidden=self.hidden_size, low_rank=self.hc_lowrank, eps=self.rms_norm_eps
        )

    def indexer(self, rotary_width: int) -> IndexerConfig:
        return IndexerConfig(
            hidden=self.hidden_size,
            heads=self.indexer_n_heads,
            width=self.indexer_head_dim,
            rotary_width=rotary_width,
            group_size=self.indexer_compress_ratio,
            budget=self.indexer_budget,
            eps=self.rms_norm_eps,
        )

    @property
    def ngram_layers(self) -> list[int]:
        """The layers before which n-grams are embedded, counted from 0."""
        layers = sorted({number - 1 for number in self.ple_layer_ids or ()})
        if layers and layers[-1] >= self.num_hidden_layers:
            raise LoadError(f"config.json has ple_layer_ids {self.ple_layer_ids} for {self.num_hidden_layers} layers.")
        return layers

    @property
    def ngrams(self) -> NgramConfig:
        ends = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id
        if not ends:
            raise LoadError("config.json lacks eos_token_id, at which the n-grams start afresh.")
        return NgramConfig(
            longest=self.ngram_size,
            heads_per_length=self.heads_per_ngram,
            rows_per_head=self.ngram_vocab_size_base,
            width=self.ple_embed_dim or self.hidden_size,
            taps=self.ple_conv_kernel_size,
            boundary=ends[0],  # as in transformers
        )


class FlashVlConfig(JsonConfig, kw_only=True):
    text_config: FlashTextConfig
    vision_config: QwenVisionConfig
    tie_word_embeddings: bool = False
