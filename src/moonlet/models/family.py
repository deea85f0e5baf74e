"""What a family of models provides to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moonlet.layers.decoder import Decoder
from moonlet.media.reader import MediaReader
from moonlet.models.prompter import Prompter
from moonlet.prompt import MediaItem
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader

Encoder = Callable[[Tensor], Tensor]  # an item's data to one row per placeholder


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    encoders: Mapping[str, Encoder] = field(default_factory=dict)  # by the kind of item

    def encode(self, item: MediaItem) -> Tensor:
        return self.encoders[item.kind](torch.tensor(item.data))


@dataclass(frozen=True)
class Family:
    """The two halves are separate, so that planning memory needs no tokenizer and prompting no weights."""

    network: Callable[[Checkpoint, Loader], Network]
    prompter: Callable[[Checkpoint, MediaReader], Prompter]
