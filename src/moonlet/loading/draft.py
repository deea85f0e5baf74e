"""Adds a draft model to a rank's network: the one that --speculative-config names, or the checkpoint's MTP head."""

from dataclasses import replace

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import Ops
from moonlet.kernels.reference import Reference
from moonlet.models.eagle3 import Eagle3
from moonlet.models.eagle3_config import draft_config
from moonlet.models.family import Network
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader, WeightInfo
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import Offload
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
        hf_overrides={},
        tokenizer=None,
        tokenizer_revision=None,
    )
    return open_checkpoint(draft_settings, update)


def with_draft(network: Network, draft: Checkpoint, load: Loader, dummy: bool) -> Network:
    """Every rank captures the hidden states that the draft reads, and the first rank holds the whole draft."""
    if network.decoder.row_width != network.decoder.config.hidden:
        raise LoadError("An EAGLE-3 draft reads one hidden state of a layer, but this model has several. Use n-grams.")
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


def with_mtp_head(network: Network, load: Loader) -> Network:
    """Returns the network unchanged if the checkpoint has no head that can be read.

    Many fine-tuned and quantized copies drop the head or leave a part of it, though their config still names it.
    """
    decoder = network.decoder
    names = decoder.config.mtp
    if names is None:
        return network
    load = replace(load, prefix=decoder.prefix)
    try:
        network.mtp_head(names, _probe_of(load), decoder)
    except LoadError:
        return network

    network = replace(network, draft_layers=(decoder.config.layers,))
    if load.rank.pp_rank:
        return network
    # Engines that share experts draft at different times, so each has the head's experts to itself.
    own_engine = replace(load.rank, dp_rank=0, dp_size=1, engines=None)
    return replace(network, draft=network.mtp_head(names, replace(load, rank=own_engine, read_share=0), decoder))


def _probe_of(load: Loader) -> Loader:
    """Returns a loader that only checks names and shapes. It leaves the devices, the store and the experts alone."""
    policy = replace(load.policy, offload=Offload())
    backends: dict[str, Ops] = {policy.home.backend: Reference(policy.precision)}
    return Loader(load.source, policy, backends, surveying=True, estimating=True, prefix=load.prefix)


def _source_of(draft: Checkpoint, load: Loader, dummy: bool) -> Source:
    if dummy:
        return draft.dummy(0, load.ops.device)
    if load.estimating:
        return draft.source_for_estimates
    draft.shards()
    return draft.source()
