"""What a family of models provides to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moonlet.cache.spec import CacheSpec, HiddenStateSpec
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import MediaItem
from moonlet.layers.decoder import Decoder
from moonlet.models.draft_model import DraftModel
from moonlet.models.mtp import MtpHead, MtpLayer
from moonlet.models.pooling.heads import Dense
from moonlet.models.pooling.spec import PoolingSpec
from moonlet.models.pooling.text_encoder import TextEncoder
from moonlet.models.prompter import Prompter
from moonlet.models.speech import Speech
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role

# An item's data to one row per placeholder. A row may be several times the decoder's width: the
# first part replaces the embedding, and the nth further part is added after the nth layer.
Encoder = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Wanted:
    """Which optional parts of a network to build."""

    media: bool = True
    speech: bool = True
    head: str | None = "lm_head"  # `DecoderConfig.head`. A decoder that pools has none

    def encoders(self, load: Loader, *names: str) -> Loader | None:
        """The loader for the encoders, whose tensors' names start so, or None if they are not wanted here.

        Each rank at the start of the pipeline has them whole.
        """
        if not self.media or load.rank.pp_rank:
            load.ignore(*names)
            return None
        return load.unsharded().with_role(Role.ENCODER)


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    encoders: Mapping[str, Encoder] = field(default_factory=dict)  # by the kind of item
    speech: Speech | None = None  # on rank 0 alone
    encoder_bytes: int = 0  # of working memory, for the largest item
    blanks: Mapping[str, Tensor] = field(default_factory=dict)  # a small item of each kind, for the warm-up
    draft_layers: tuple[int, ...] = ()  # the layers whose input states a draft model reads
    draft: DraftModel | None = None  # on the first stage; EAGLE-3 is on rank 0 alone
    mtp_head: type[MtpLayer] = MtpHead  # what is built from `DecoderConfig.mtp`, if the engine drafts with it
    pooling_head: list[Dense] | None = None  # what follows the last final state, if the network pools

    @property
    def media_state_specs(self) -> list[HiddenStateSpec]:
        """The talker reads the decoder's hidden states at media tokens, so a network that speaks caches those too."""
        return [HiddenStateSpec(self.decoder.config.hidden)] if self.speech else []

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """All that this rank caches for each token of a sequence."""
        specs: list[CacheSpec] = [*self.decoder.cache_specs, *self.media_state_specs]
        if self.decoder.routing_log:
            specs += self.decoder.routing_log.cache_specs
        if self.draft:
            specs += self.draft.cache_specs
        if self.speech:
            specs += self.speech.talker.cache_specs
        return specs

    def encode(self, item: MediaItem) -> Tensor:
        return self.encoders[item.kind](torch.tensor(item.data).to(self.decoder.ops.device)).float()


@dataclass(frozen=True)
class Family:
    """The two halves are separate, so that planning memory needs no tokenizer and prompting no weights."""

    network: Callable[[Checkpoint, Loader, Wanted], Network]
    prompter: Callable[[Checkpoint, MediaReader], Prompter]
    can_pool: bool = False  # its network heeds `Wanted.head`


@dataclass(frozen=True)
class EncoderFamily:
    """A family of text encoders, which only pool."""

    encoder: Callable[[Checkpoint, Loader, PoolingSpec], TextEncoder]
    prompter: Callable[[Checkpoint, MediaReader], Prompter]
