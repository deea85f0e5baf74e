"""Adds the draft model that --speculative-config names to a rank's network."""

from dataclasses import replace

from moonlet.config.engine import EngineConfig
from moonlet.models.eagle3 import Eagle3
from moonlet.models.eagle3_config import draft_config
from moonlet.models.family import Network
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader, WeightInfo
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.source import Source


def open_draft(settings: EngineConfig, update: bool = True) -> Checkpoint | None:
    speculation = settings.speculative.speculation(gpu=False)
    if not (speculation and speculation.model):
        return None
    draft_settings = settings.with_flags(
        model=speculation.model,
        revision=speculation.revision,
        load_format="dummy" if settings.model.load_format == "dummy" else "auto",
        mmproj=None,
        tokenizer=None,
        tokenizer_revision=None,
    )
    return open_checkpoint(draft_settings, update)


def with_draft(network: Network, draft: Checkpoint, load: Loader, dummy: bool) -> Network:
    """Every rank captures the hidden states that the draft reads, and the first rank holds the whole draft."""
    config = draft_config(draft, network.decoder.config)
    network = replace(network, draft_layers=config.target_layers)
    if not load.rank.leads:
        return network

    def report(weight: WeightInfo) -> None:
        load.report(weight._replace(entry=None))  # the draft's weights stay out of the model's store

    source = _source_of(draft, load, dummy)
    target_load = replace(load.unsharded(), store=None, report=report)
    eagle = Eagle3(config, replace(target_load, source=source), network.decoder, target_load)
    if load.surveying and not load.estimating:
        source.check_all_used()
    return replace(network, draft=eagle)


def _source_of(draft: Checkpoint, load: Loader, dummy: bool) -> Source:
    if dummy:
        return draft.dummy(0, load.ops.device)
    if load.estimating:
        return draft.source_for_estimates
    draft.shards()
    return draft.source()
