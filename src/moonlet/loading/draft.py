"""Adds the draft that --speculative-config names to a rank's network."""

from dataclasses import replace

from moonlet.config.engine import EngineConfig
from moonlet.models.eagle3 import Eagle3, draft_config
from moonlet.models.family import Network
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.rank import Rank


def open_draft(settings: EngineConfig, update: bool = True) -> Checkpoint | None:
    if not ((asked := settings.speculative.speculation(gpu=False)) and asked.model):
        return None
    return open_checkpoint(settings.with_flags(model=asked.model, revision=asked.revision, mmproj=None), update)


def with_draft(network: Network, draft: Checkpoint, load: Loader, dummy: bool) -> Network:
    """Every rank taps its layers, and the first holds the whole draft. Its weights stay out of the model's store."""
    config = draft_config(draft, network.decoder.config)
    if not load.rank.leads:
        return replace(network, taps=config["taps"])
    if dummy or (load.estimating and not draft.has_weights):
        source = draft.dummy(0, load.ops.device)
    else:
        if not load.estimating:
            draft.shards()
        source = draft.source()
    whole = replace(load.used(0), rank=Rank(), store=None, report=lambda piece: load.report(piece._replace(entry=None)))
    eagle = Eagle3(config, replace(whole, source=source), network.decoder, whole)
    if load.surveying and not load.estimating:
        source.check_all_used()
    return replace(network, taps=config["taps"], draft=eagle)
