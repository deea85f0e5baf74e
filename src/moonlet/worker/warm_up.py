"""Takes a network once along each of its paths before it serves, so that no request waits for a compiler."""

from collections.abc import Sequence
from typing import Any

import torch

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.layers.decoder import Decoder, Embed, LayerStack
from moonlet.layers.mla import EXPAND_FROM_KEYS
from moonlet.models.draft_model import DraftModel
from moonlet.models.family import Network
from moonlet.models.speech import Speech, VocoderState
from moonlet.worker.batch import fixed_batch
from moonlet.worker.sample import SamplingRow, sample

_ALL_FILTERS = [SamplingRow(temperature=1, min_p=0, top_k=2, top_p=0.5, uniform=0.5)]


def warm_up_layers(model: LayerStack, caches: Sequence[Any], embed: Embed | None = None) -> None:
    """Runs one step with a decoding sequence, a short prompt and a long one. All of them use only the first page."""
    ops = model.ops
    if not ops.compiles:
        return
    spans = [range(1), range(2), range(EXPAND_FROM_KEYS)]
    pages = [[0] * (EXPAND_FROM_KEYS // PAGE_SIZE)] * len(spans)
    num_rows = sum(map(len, spans))
    hidden = ops.empty((num_rows, model.row_width), torch.float32).zero_()
    with ops.warm_up():
        if embed:
            embed(ops.empty((num_rows,), torch.int32).zero_(), hidden)
        model.forward(hidden, fixed_batch(model, pages, spans), caches)


def warm_up_network(network: Network) -> None:
    """Runs all that `warm_up_layers` does not reach: heads, sampling, encoders, and the rest of drafts and speech."""
    ops = network.decoder.ops
    if not ops.compiles:
        return
    with ops.warm_up():
        if network.decoder.rank.pp_rank == 0:
            _warm_up_head(network.decoder)
        for kind, blank in network.blanks.items():
            network.encoders[kind](blank.to(ops.device))
        if network.draft:
            _warm_up_draft(network.draft, len(network.draft_layers), network.decoder.row_width)
        if network.speech:
            _warm_up_speech(network.speech)


def _warm_up_head(decoder: Decoder) -> None:
    ops = decoder.ops
    hidden = ops.empty((1, decoder.row_width), torch.float32).zero_()
    logits = decoder.logits(hidden, ops.empty((1, decoder.config.logits_width), torch.float32))
    sample(logits, _ALL_FILTERS, ops)


def _warm_up_draft(draft: DraftModel, num_layers: int, hidden: int) -> None:
    states = draft.fuse(torch.zeros((1, num_layers, hidden), device=draft.ops.device))
    draft.inputs(draft.propose(states), draft.feed_back(states))


def _warm_up_speech(speech: Speech) -> None:
    predictor = speech.predictor
    _warm_up_head(speech.talker)
    _warm_up_head(predictor.decoder)
    states = speech.text_rows([speech.padding]) + speech.talker.embed.of([0])
    for head, table in zip(predictor.heads, predictor.tables, strict=True):
        table.of([0])
        sample(head(states), _ALL_FILTERS, speech.talker.ops)
    speech.vocoder(torch.zeros((1, 4, 1 + len(predictor.heads)), dtype=torch.int64), [VocoderState()])
