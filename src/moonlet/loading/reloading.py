"""Builds a running model's network again from new weights, beside the one that it is to replace."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace

from moonlet.common.errors import LoadError
from moonlet.common.machine import available_memory
from moonlet.loading.adapters import new_sites
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.models.family import Network
from moonlet.weights.loader import Loader
from moonlet.weights.policy import ON_CPU, ON_DISK, Policy
from moonlet.weights.registry import WeightRegistry
from moonlet.weights.store_files import StoreFolder
from moonlet.weights.units import size
from moonlet.weights.update import WeightUpdate

_GROWTH_ON_GPU = 1.05  # The cache was sized beside the first weights, and only this much more is sure to fit.


def check_update(spec: ModelSpec, update: WeightUpdate) -> WeightUpdate:
    """Checks every name, shape and number while the model goes on serving. Returns the update with its fingerprint."""
    update = update.with_fingerprint(spec.checkpoint)
    update.check_newest(spec.checkpoint)
    whole = _with_real_weights(spec)
    source = update.source(spec.checkpoint)
    whole.measure(source, Policy.of(spec.settings, gpu=False), rank=0, estimating=False)
    source.check_all_used()
    return update._replace(id=secrets.token_hex(16))


def mtp_names_of(network: Network) -> tuple[str, ...]:
    """Returns how the names of the tensors of the network's MTP head start, if it drafts with one."""
    decoder = network.decoder
    if not network.draft_layers:
        return ()
    return tuple(f"{decoder.prefix}{name}." for name in decoder.config.mtp or ())


@dataclass
class Reloader:
    """It implements `worker.worker.WeightKeeper`, which says what each method is for."""

    spec: ModelSpec
    loader: Loader  # the one that built the first network
    rank: int
    needs: MemoryNeeds
    registry: WeightRegistry  # of the network that is served
    mtp_names: tuple[str, ...]  # Trainers do not save the MTP head, and an old one only drafts less well.
    prepared: WeightRegistry | None = None

    def __post_init__(self) -> None:
        self._first_fingerprint = self._checkpoint_fingerprint()

    def offload(self, keep_in_ram: bool) -> None:
        self._check_movable()
        self.registry.save(StoreFolder(self.spec.settings.model.weight_cache_dir).path, keep_in_ram)
        self.registry.release()

    def restore(self) -> None:
        self.registry.restore()

    def finish(self, commit: bool) -> None:
        if commit:
            assert self.prepared
            self.registry.release()  # The old weights may share a mapping with something that lives on.
            self.registry = self.prepared
        self.prepared = None

    def _check_movable(self) -> None:
        if self.needs.bytes_at(ON_DISK):
            raise LoadError("A model with experts on disk can neither sleep nor take new weights.")

    def prepare(self, update: WeightUpdate) -> Network:
        """The new weights stay out of the store on disk, which would otherwise gain a file at each step of training."""
        self._check_movable()
        spec = _with_real_weights(self.spec)
        # A trainer may have saved over the checkpoint, whose MTP head is then no longer where its headers said.
        is_intact = self._first_fingerprint and self._checkpoint_fingerprint() == self._first_fingerprint
        source = update.source(spec.checkpoint, optional=self.mtp_names if is_intact else ())
        policy = self.loader.policy
        needs = spec.measure(source, policy, self.rank, estimating=False)
        self._check_mtp_head(needs)
        source.check_all_used()  # `check_update` has seen only the layers of a pipeline's first stage.
        self._check_room(needs)
        registry = WeightRegistry()
        sites = new_sites(spec.settings, policy, self.loader.ops)
        network = spec.build(replace(self.loader, source=source, adapters=sites, registry=registry))
        if update.with_fingerprint(spec.checkpoint) != update:
            raise LoadError("The files of the new weights have changed since they were checked.")
        self.prepared = registry
        return network

    def _checkpoint_fingerprint(self) -> str | None:
        """Returns None if no MTP head can be read from the checkpoint's files."""
        checkpoint = self.spec.checkpoint
        with suppress(OSError, LoadError):
            if self.mtp_names and checkpoint.has_weights and not checkpoint.needs_download:
                return checkpoint.fingerprint()
        return None

    def _check_mtp_head(self, needs: MemoryNeeds) -> None:
        """The cache and the scheduler were set up for drafts with a head, or for none."""
        advice = "Start with --speculative-config none."
        if needs.has_mtp_head and not self.needs.has_mtp_head:
            raise LoadError(f"The new weights bring an MTP head that the old ones lack. {advice}")
        if self.needs.has_mtp_head and not needs.has_mtp_head:
            raise LoadError(f"The new weights lack the MTP head, and the old one's files have changed. {advice}")

    def _check_room(self, needs: MemoryNeeds) -> None:
        in_ram = needs.bytes_at(ON_CPU)
        if in_ram > available_memory():
            raise LoadError(
                f"The new weights need {size(in_ram)} of RAM beside the old ones, and {size(available_memory())} is "
                "available. Put the engine to sleep first, which frees the old ones."
            )
        if needs.platform.is_gpu and needs.resident_bytes > _GROWTH_ON_GPU * self.needs.resident_bytes:
            raise LoadError(
                f"The new weights take {size(needs.resident_bytes)} of the GPU, and the old ones "
                f"{size(self.needs.resident_bytes)}. Save them in the type that the model was started with."
            )


def _with_real_weights(spec: ModelSpec) -> ModelSpec:
    """A trainer may start the model with dummy weights, and send the first real ones as an update."""
    return spec.changed(load_format="auto") if spec.has_dummy_weights and spec.draft is None else spec
