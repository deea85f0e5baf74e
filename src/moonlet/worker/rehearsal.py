"""Takes a network once along each of its paths before it serves, so that no request waits for a compiler."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.layers.attention import Batch, Extent
from moonlet.layers.decoder import Decoder
from moonlet.layers.mla import EXPAND_FROM_KEYS
from moonlet.models.family import Network
from moonlet.models.speech import VocoderState
from moonlet.worker.draw import Rule, draw

_SAMPLED = [Rule(temperature=1, min_p=0, top_k=2, top_p=0.5, chance=0.5)]


def rehearse_decoder(decoder: Decoder, caches: Sequence[Any], from_tokens: bool) -> None:
    """One step with a decoding sequence, a short prompt and a long one. All of them use the first page."""
    ops, config, sizes = decoder.ops, decoder.config, [1, 2, EXPAND_FROM_KEYS]
    if not ops.compiles:
        return

    def indices(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32).to(ops.device)

    starts, tokens = [0, *accumulate(sizes)], sum(sizes)
    zeros, lengths = indices([0] * tokens), indices([place + 1 for size in sizes for place in range(size)])
    paging = Paging(zeros, lengths, indices(starts), indices([[0] * (max(sizes) // PAGE_SIZE)] * len(sizes)), 1)
    extents = [Extent(start, stop, stop - start) for start, stop in pairwise(starts)]
    hidden = ops.empty((tokens, config.hidden), torch.float32).zero_()
    with ops.rehearsal():
        if from_tokens:
            decoder.embed(zeros)
        cos_sin = decoder.cos_sin(hidden.new_zeros((tokens, config.rotary.axis_count)))
        decoder.forward(hidden, Batch(cos_sin, paging, decoder.partial_sums(tokens), extents), caches)
        if decoder.rank.pp_rank == 0:
            logits = decoder.logits(hidden[:1], ops.empty((1, config.vocabulary), torch.float32))
            draw(logits, _SAMPLED, ops)


def rehearse_rest(network: Network) -> None:
    """The encoders, what lies around a draft's layer, and all of speech but its two decoders."""
    ops, speech = network.decoder.ops, network.speech
    if not ops.compiles:
        return
    with ops.rehearsal():
        for kind, blank in network.blanks.items():
            network.encoders[kind](blank.to(ops.device))
        if draft := network.draft:
            states = draft.fuse(torch.zeros((1, len(network.taps), network.decoder.config.hidden), device=ops.device))
            draft.inputs(draft.guess(states), draft.fed_back(states))
        if speech:
            states = speech.text_rows([speech.padding]) + speech.talker.embed.of([0])
            for head, table in zip(speech.predictor.heads, speech.predictor.tables, strict=True):
                table.of([0])
                draw(head(states), _SAMPLED, ops)
            speech.vocoder(torch.zeros((1, 4, 1 + len(speech.predictor.heads)), dtype=torch.int64), [VocoderState()])
