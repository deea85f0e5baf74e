"""EAGLE-3 drafts: one decoder layer, with grouped or latent attention, that reads a few of its target's states."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moonlet.cache.spec import LayerSpec
from moonlet.common.errors import LoadError
from moonlet.layers.attention import GQA
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.decoder import Attention, Decoder
from moonlet.layers.mla import MLA
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.rotary import Rotary
from moonlet.layers.vocabulary import Embedding, Head
from moonlet.models.decoders.mla import MlaTextConfig, mla_config
from moonlet.models.eagle3_config import Eagle3Config
from moonlet.weights.loader import Loader
from moonlet.weights.source import FileSource


class Eagle3:
    """A `DraftModel` whose row is a token's embedding beside a state. The layer works on that state."""

    def __init__(self, config: Eagle3Config, load: Loader, target: Decoder, target_load: Loader) -> None:
        hidden = config.layer.hidden_size
        eps = config.layer.rms_norm_eps
        num_inputs = len(config.target_layers)
        self.ops = load.ops
        self.rank = load.rank
        self.row_width = 2 * hidden
        self.branch_width = hidden
        self._hidden = hidden

        layer = load.at("midlayer" if load.has("midlayer.mlp.up_proj") else "layers.0")
        self._attention, self.rotary = _attention(config, layer.at("self_attn"))
        self.cos_sin = self.rotary.on(load.ops)
        self._mlp = GatedMLP(layer.at("mlp"), hidden, config.layer.dense_width)
        self._embed_norm = Norm.rms(layer, "input_layernorm", hidden, eps)
        self._state_norm = Norm.rms(layer, "hidden_norm", hidden, eps)
        self._mlp_norm = Norm.rms(layer, "post_attention_layernorm", hidden, eps)
        self._final_norm = Norm.rms(load, "norm", hidden, eps)
        self._norm_before_residual = config.options.norm_before_residual
        self._norm_output = config.options.norm_output

        self._fc = Linear.load(load, "fc", hidden, num_inputs * hidden)
        self._fc_norms = []
        if config.options.fc_norm:
            self._fc_norms = [Norm.rms(load, f"fc_norm.{index}", hidden, eps) for index in range(num_inputs)]
        if config.options.norm_before_fc:
            self._fc_norms = [Norm.rms(load, "input_norm", num_inputs * hidden, eps)]
        self._load_vocabulary(config, load, target, target_load)

    @property
    def cache_specs(self) -> list[LayerSpec]:
        return [self._attention.cache_spec]

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        x = aux_hidden_states.flatten(1)
        if self._fc_norms:
            parts = x.chunk(len(self._fc_norms), 1)
            x = torch.cat([norm(part) for norm, part in zip(self._fc_norms, parts, strict=True)], 1)
        return self._fc(x).float()

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        return torch.cat((self.embed(tokens.int()), states), 1)

    def states(self, rows: Tensor) -> Tensor:
        return rows[:, self._hidden :]

    def forward(self, hidden: Tensor, batch: ForwardBatch, caches: Sequence[Any]) -> None:
        width = self._hidden
        states = self.states(hidden)
        x = self.ops.empty((len(hidden), self.row_width))
        self._embed_norm(hidden[:, :width], x[:, :width])
        self._state_norm(states, x[:, width:])
        if self._norm_before_residual:
            self._state_norm(states, states)
        self._attention(x, batch, caches[0], states)
        self._mlp(self._mlp_norm(states), states)

    def logits(self, states: Tensor) -> Tensor:
        """They are over the draft model's own vocabulary, which may be smaller than the target's."""
        assert self.head
        return self.head(self._final_norm(states))

    def propose(self, states: Tensor) -> Tensor:
        best = self.logits(states).argmax(1)
        return best if self._offsets is None else best + self._offsets[best]

    def feed_back(self, states: Tensor) -> Tensor:
        return self._final_norm(states).float() if self._norm_output else states

    def _load_vocabulary(self, config: Eagle3Config, load: Loader, target: Decoder, target_load: Loader) -> None:
        """What the draft lacks is the target's. Where ranks have split that, the draft reads a whole copy."""
        theirs = target.config
        own = config.options.draft_vocab_size or config.layer.vocab_size
        whole = replace(target_load.as_duplicate(), prefix=target.prefix) if target.rank.tp_size > 1 else None
        table = f"{theirs.body}.{theirs.embedding}"
        shape = theirs.vocabulary, theirs.hidden
        if load.has("embed_tokens"):
            self.embed = Embedding(load, "embed_tokens", *shape)
        else:
            self.embed = Embedding(whole, table, *shape) if whole else target.embed
        self.head: Head | None
        if load.has("lm_head") or own != theirs.vocabulary:
            self.head = Head(load, "lm_head", own, theirs.hidden)
        else:
            self.head = Head(whole, table if theirs.tied else str(theirs.head), *shape) if whole else target.head

        self._offsets = None  # draft id i is target id i + offsets[i]
        load.ignore("t2d", "d2t", "verifier_")
        if own != theirs.vocabulary and isinstance(load.source, FileSource):
            stored = load.source.tensor("d2t", (own,), [torch.int64, torch.int32])
            if not load.surveying:
                tokens = torch.arange(own) + stored.read()
                if not 0 <= int(tokens.min()) <= int(tokens.max()) < theirs.vocabulary:
                    raise LoadError(f"The draft's d2t leads outside the model's {theirs.vocabulary:,} tokens.")
                self._offsets = (tokens - torch.arange(own)).to(self.ops.device)


def _attention(config: Eagle3Config, load: Loader) -> tuple[Attention, Rotary]:
    layer = config.layer
    hidden = layer.hidden_size
    if isinstance(layer, MlaTextConfig):
        sizes, rotary = mla_config(layer)
        return MLA(load, sizes, inputs=2 * hidden), rotary
    head_norm_eps = layer.rms_norm_eps if config.options.model_type == "qwen3" else None
    attention = GQA(
        load, hidden, layer.heads, inputs=2 * hidden, bias=layer.attention_bias, head_norm_eps=head_norm_eps
    )
    return attention, replace(Rotary.from_config(layer.rope, layer.heads.width), axes=())
