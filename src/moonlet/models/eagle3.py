"""EAGLE-3 drafts: one decoder layer, with grouped or latent attention, that reads a few of its target's states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import CacheShape
from moonlet.layers.attention import GQA, Batch
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.decoder import Attention, Decoder, DecoderConfig
from moonlet.layers.mla import MLA
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.rotary import Rotary
from moonlet.layers.vocabulary import Embedding, Head
from moonlet.models.decoders.config import heads_of, require
from moonlet.models.decoders.mla import mla_config
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.loader import Loader
from moonlet.weights.source import Stored


def draft_config(draft: Checkpoint, target: DecoderConfig) -> Config:
    """In one spelling, with its `taps`. A draft that does not fit the target is refused."""
    given = draft.config
    config = given | (given.get("transformer_layer_config") or {}) | (given.get("eagle_config") or {})
    if "eagle3" not in (kind := str(given.get("architectures") or given.get("speculators_model_type"))).lower():
        raise LoadError(f"{draft.name} is {kind}, and not an EAGLE-3 draft.")
    require(config, num_hidden_layers=1, hidden_act="silu", mlp_bias=False)
    sizes = {
        "hidden size": (config["hidden_size"], target.hidden),
        "vocabulary": (config["vocab_size"], target.vocabulary),
    }
    for name, (own, theirs) in sizes.items():
        if own != theirs:
            raise LoadError(f"The draft {draft.name} has a {name} of {own:,}, and the model one of {theirs:,}.")

    # A tap is the residual stream as it enters a layer. A list that starts at 1 numbers the layers that it leaves.
    taps = config.get("eagle_aux_hidden_state_layer_ids") or [2, target.layers // 2, target.layers - 3]
    taps = [tap + 1 for tap in taps] if config.get("eagle_aux_hidden_state_layer_ids") and taps[0] == 1 else taps
    if not all(0 <= tap <= target.layers for tap in taps):
        raise LoadError(f"The draft {draft.name} reads layers {taps}, and the model has {target.layers}.")
    return config | {"taps": tuple(taps)}


class Eagle3(Decoder):
    """A row is a token's embedding beside a state of the position before it, and the layer works on that state.

    The state is fused from the target's taps. Where the target has not been yet, it is the draft's own last output.
    """

    def __init__(self, config: Config, load: Loader, target: Decoder, target_load: Loader) -> None:
        hidden, eps, taps = config["hidden_size"], config.get("rms_norm_eps", 1e-6), len(config["taps"])
        layer = load.at("midlayer" if load.has("midlayer.mlp.up_proj") else "layers.0")
        self.attention, rotary = _attention(config, layer.at("self_attn"))
        self.ops, self.rank, self.cos_sin, self._hidden = load.ops, load.rank, rotary.on(load.ops), hidden
        self.config = DecoderConfig(hidden, 2 * hidden, 1, eps, target.config.context_length, rotary)
        self._mlp = GatedMLP(layer.at("mlp"), hidden, config["intermediate_size"])
        self._embed_norm, self._state_norm, self._mlp_norm = (
            Norm.rms(layer, name, hidden, eps)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.norm, self._fc = Norm.rms(load, "norm", hidden, eps), Linear.load(load, "fc", hidden, taps * hidden)
        self._tap_norms = [Norm.rms(load, f"fc_norm.{n}", hidden, eps) for n in range(taps) if config.get("fc_norm")]
        if config.get("norm_before_fc"):
            self._tap_norms = [Norm.rms(load, "input_norm", taps * hidden, eps)]
        self._norm_before_residual, self._norm_output = config.get("norm_before_residual"), config.get("norm_output")
        self._load_vocabulary(config, load, target, target_load)

    @property
    def cache_shapes(self) -> list[CacheShape]:
        return [self.attention.cache_shape]

    def fuse(self, taps: Tensor) -> Tensor:
        """From `[rows, taps, hidden]`."""
        x = taps.flatten(1)
        if norms := self._tap_norms:
            x = torch.cat([norm(part) for norm, part in zip(norms, x.chunk(len(norms), 1), strict=True)], 1)
        return self._fc(x).float()

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        return torch.cat((self.embed(tokens.int()), states), 1)

    def states(self, rows: Tensor) -> Tensor:
        return rows[:, self._hidden :]

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        after: Callable[[int], None] | None = None,
        wanted: Tensor | None = None,
    ) -> None:
        x, state, width = self.ops.empty((len(hidden), 2 * self._hidden)), self.states(hidden), self._hidden
        self._embed_norm(hidden[:, :width], x[:, :width])
        self._state_norm(state, x[:, width:])
        if self._norm_before_residual:
            self._state_norm(state, state)
        self.attention(x, batch, caches[0], state)
        self._mlp(self._mlp_norm(state), state)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """None worth the name: most rows only fill the cache, and `guess` takes the few that count."""
        return self.states(hidden)

    def scores(self, states: Tensor) -> Tensor:
        """Over the draft's own vocabulary."""
        assert self.head
        return self.head(self.norm(states))

    def guess(self, states: Tensor) -> Tensor:
        """The likeliest tokens, as the target numbers them."""
        best = self.scores(states).argmax(1)
        return best if self._offsets is None else best + self._offsets[best]

    def fed_back(self, states: Tensor) -> Tensor:
        return self.norm(states).float() if self._norm_output else states

    def _load_vocabulary(self, config: Config, load: Loader, target: Decoder, target_load: Loader) -> None:
        """What the draft lacks is the target's. Where ranks have split that, the draft reads a whole copy."""
        theirs, own = target.config, config.get("draft_vocab_size") or config["vocab_size"]
        whole = replace(target_load.copied(), prefix=target.prefix) if target.rank.tp_size > 1 else None
        table, shape = f"{theirs.body}.{theirs.embedding}", (theirs.vocabulary, theirs.hidden)
        if load.has("embed_tokens"):
            self.embed = Embedding(load, "embed_tokens", *shape)
        else:
            self.embed = Embedding(whole, table, *shape) if whole else target.embed
        if load.has("lm_head") or own != theirs.vocabulary:
            self.head = Head(load, "lm_head", own, theirs.hidden)
        else:
            self.head = Head(whole, table if theirs.tied else str(theirs.head), *shape) if whole else target.head

        self._offsets = None  # draft id i is target id i + offsets[i]
        load.ignore("t2d", "d2t", "verifier_")
        if own != theirs.vocabulary and isinstance(load.source, Stored):
            stored = load.source.tensor("d2t", (own,), [torch.int64, torch.int32])
            if not load.surveying:
                tokens = torch.arange(own) + stored.read()
                if not 0 <= int(tokens.min()) <= int(tokens.max()) < theirs.vocabulary:
                    raise LoadError(f"The draft's d2t leads outside the model's {theirs.vocabulary:,} tokens.")
                self._offsets = (tokens - torch.arange(own)).to(self.ops.device)


def _attention(config: Config, load: Loader) -> tuple[Attention, Rotary]:
    hidden = config["hidden_size"]
    if config.get("kv_lora_rank"):
        sizes, rotary = mla_config(config)
        return MLA(load, sizes, inputs=2 * hidden), rotary
    heads, bias = heads_of(config), config.get("attention_bias", False)
    head_norm_eps = config.get("rms_norm_eps", 1e-6) if config.get("model_type") == "qwen3" else None
    attention = GQA(load, hidden, heads, inputs=2 * hidden, bias=bias, head_norm_eps=head_norm_eps)
    return attention, replace(Rotary.from_config(config, heads.width), axes=())
