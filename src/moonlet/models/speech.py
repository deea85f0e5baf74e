"""What a family provides so that the engine can speak its answers.

Speech is made of codec frames. For each, the talker picks the first code and the predictor the
others. The talker's next input is that frame's embedding plus the row of the next text token.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moonlet.common.sampling import SamplingParams
from moonlet.inputs.prompt import Prompt
from moonlet.layers.decoder import Decoder
from moonlet.layers.vocabulary import Embedding, Head


@dataclass(frozen=True)
class Predictor:
    """A small decoder, started afresh for every frame. It has a head and a table for each later code."""

    decoder: Decoder
    heads: Sequence[Head]
    tables: Sequence[Embedding]
    sampling: SamplingParams


@dataclass
class VocoderState:
    """What one stream's earlier frames leave behind in each layer."""

    frames: int = 0
    tails: dict[Any, Tensor] = field(default_factory=dict)


# `[streams, frames, codes]` to `[streams, samples]`. The streams have all begun, or none has.
Vocoder = Callable[[Tensor, Sequence[VocoderState]], Tensor]


class Opening(NamedTuple):
    """The talker's first inputs. The last still lacks the embedding of the answer's first token."""

    embeds: Tensor
    positions: Tensor  # on the host
    sources: Sequence[int]  # for the leading inputs, their places in the prompt. They depend on nothing later in it


class Speech(Protocol):
    voices: Mapping[str, int]  # by lower-case name, the default first
    sample_rate: int
    talker: Decoder
    sampling: SamplingParams  # of first codes; `max_tokens` is the most frames
    forbidden: Sequence[int]  # ids of the talker that are not codes
    end_code: int
    predictor: Predictor
    vocoder: Vocoder
    end_of_text: int  # the text token after the answer's last
    padding: int  # and the one for ever after that

    def opening(self, prompt: Prompt, aux_states: Tensor, voice: str) -> Opening:
        """`aux_states` holds the text decoder's hidden states, one for each media token of the prompt."""

    def text_rows(self, tokens: Sequence[int]) -> Tensor: ...
