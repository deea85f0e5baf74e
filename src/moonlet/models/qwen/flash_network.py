"""Qwen3.8-Flash-Next: Qwen3.5's layers on a residual of four streams, with sparse attention and a table of n-grams."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from moonlet.cache.spec import CacheSpec
from moonlet.common.errors import LoadError
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.decoder import MLP, Attention, Block, Decoder
from moonlet.layers.ngram_embedding import NgramEmbedding
from moonlet.layers.sparse_attention import SparseAttention
from moonlet.models.decoders.config import decoder_config, supports_only
from moonlet.models.decoders.gqa import dense_or_moe, gqa_attention, gqa_rotary
from moonlet.models.family import Network, Wanted
from moonlet.models.qwen.flash_config import FlashTextConfig, FlashVlConfig
from moonlet.models.qwen.flash_mtp import MTP_NAMES, FlashMtpHead
from moonlet.models.qwen.hybrid_network import gated_delta_net
from moonlet.models.qwen.network import with_vision_encoder
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def flash_text_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(FlashDecoder(checkpoint.parse(FlashTextConfig), load), mtp_head=FlashMtpHead)


def flash_vl_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(FlashVlConfig)
    supports_only(config.vision_config, deepstack_visual_indexes=[])
    tied = config.tie_word_embeddings or config.text_config.tie_word_embeddings
    decoder = FlashDecoder(config.text_config, load, body="model.language_model", tied=tied)
    return replace(with_vision_encoder(decoder, config.vision_config, checkpoint, load, wanted), mtp_head=FlashMtpHead)


class _BlockWithNgrams(Block):
    ngrams: NgramEmbedding

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any, output_rows: Tensor | None = None) -> None:
        ngram_cache, mixer_cache = cache
        self.ngrams(hidden, batch, ngram_cache)
        super().__call__(hidden, batch, mixer_cache, output_rows)


class FlashDecoder(Decoder):
    def __init__(self, config: FlashTextConfig, load: Loader, **overrides: Any) -> None:
        """`overrides` are fields of `DecoderConfig`."""
        supports_only(config, attn_output_gate=True, indexer_kv_heads=1)
        if not load.rank.all_stages_have_tokens:
            _check_first_stage(config, load)
        load.ignore("mtp.")
        self._text_config = config
        self._streams = config.streams
        self._ngrams: dict[int, NgramEmbedding] = {}
        rotary = gqa_rotary(config, load)
        self._indexer = config.indexer(rotary_width=2 * len(rotary.frequencies))
        sizes = decoder_config(config, rotary, norm_offset=config.norm_offset, mtp=MTP_NAMES, **overrides)
        super().__init__(load, sizes, self._mixer_and_mlp, self._streams)

    def build_block(self, load: Loader, index: int) -> Block:
        if index not in self._text_config.ngram_layers:
            return super().build_block(load, index)
        block = _BlockWithNgrams(load, *self._mixer_and_mlp(load, index), self._streams.connections(load, index))
        block.ngrams = self._ngrams[index] = NgramEmbedding(load.at("ple"), self._text_config.ngrams, self._streams)
        return block

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """After those of the blocks come two for each table: its token ids, and its convolution's state."""
        specs = super().cache_specs
        for ngrams in self._ngrams.values():
            specs += [ngrams.lookup.cache_spec, ngrams.cache_spec]
        return specs

    def forward(self, hidden: Tensor, batch: ForwardBatch, caches: Sequence[Any]) -> None:
        block_caches = list(caches[: len(self.blocks)])
        table_caches = iter(caches[len(self.blocks) :])
        for layer, ngrams in self._ngrams.items():
            ngrams.lookup.prefetch(batch, next(table_caches))
            index = self.layers.index(layer)
            block_caches[index] = next(table_caches), block_caches[index]
        if self.rank.pp_rank == 0:
            self.ops.host(partial(self._streams.spread, hidden))
        super().forward(hidden, batch, block_caches)

    def _mixer_and_mlp(self, block: Loader, index: int) -> tuple[Attention, MLP]:
        config = self._text_config
        if index in config.recurrent_layers:
            return gated_delta_net(block, config), dense_or_moe(block, config)
        attention = gqa_attention(block, config, index, qk_norm=True)
        return SparseAttention(block.at("self_attn.indexer"), self._indexer, attention), dense_or_moe(block, config)


def _check_first_stage(config: FlashTextConfig, load: Loader) -> None:
    """Only a pipeline's first stage has the token ids, from which a table's rows follow."""
    first_stage = replace(load.rank, pp_rank=0).layers(config.num_hidden_layers)
    for layer in config.ngram_layers:
        if layer not in first_stage:
            raise LoadError(
                f"The n-gram table needs the first {layer + 1} layers in a pipeline's first stage, so "
                f"--pipeline-parallel-size can be at most {config.num_hidden_layers // (layer + 1)}."
            )
