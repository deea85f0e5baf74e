"""Which tiers a rank's prefix cache has beyond its memory, and what makes their pages stale."""

import hashlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from moonlet.cache.spec import PagedSpec
from moonlet.common.errors import LoadError
from moonlet.common.machine import available_memory
from moonlet.config.engine import EngineConfig
from moonlet.distributed.mesh import Mesh
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.loading.weight_identity import identify_files
from moonlet.models.processor_files import processor_config
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.units import size
from moonlet.worker.tiers.disk import DiskTier
from moonlet.worker.tiers.offload import OffloadWorker
from moonlet.worker.tiers.tier import HostTier, PageTier
from moonlet.worker.worker import Worker

_FORMAT = 2  # The version of the pages' keys and files.


def open_tiers(settings: EngineConfig, gpu: bool, local_ranks: int) -> list[PageTier]:
    """Returns the tiers, the quickest first. Call it before loading, so that a mistake shows before the long wait."""
    tiers: list[PageTier] = []
    if gpu and settings.offloading_bytes:
        wanted = settings.offloading_bytes * local_ranks
        available = available_memory()
        if wanted > available:
            raise LoadError(f"--kv-offloading-size needs {size(wanted)} of RAM, and {size(available)} is available.")
        tiers.append(HostTier(settings.offloading_bytes))
    if _uses_disk(settings):
        tiers.append(DiskTier(str(settings.cache.prefix_cache_dir), settings.cache.prefix_cache_size))
    return tiers


def identify_weights(spec: ModelSpec, with_draft: bool) -> list[object]:
    """Returns what tells these weights from any others. Pages in RAM die with the process, so they need nothing."""
    settings = spec.settings
    if not _uses_disk(settings):
        return []
    if settings.model.load_format == "dummy":
        return [settings.sampling.seed or 0]
    memo_folder = Path(str(settings.cache.prefix_cache_dir)).expanduser()
    return [identify_files(checkpoint.shards(), memo_folder) for checkpoint in _checkpoints(spec, with_draft)]


def open_offload_worker(
    spec: ModelSpec,
    needs: MemoryNeeds,
    worker: Worker,
    tiers: Sequence[PageTier],
    weights_before_loading: list[object],
    mesh: Mesh | None,
) -> OffloadWorker:
    """A page depends on what every rank computes, so each rank's identity is that of them all."""
    # If the files changed while they were read, no other start will have this pair of identities.
    weights = weights_before_loading, identify_weights(spec, worker.rank.leads)
    digest = hashlib.sha256(ascii([weights, *_page_facts(spec, needs, worker)]).encode()).digest()
    readers = writers = None
    if mesh and spec.settings.parallel.ranks > 1:
        readers = mesh.host_group("readers")
        writers = mesh.host_group("writers")
        digest = readers.gather(torch.tensor(list(digest), dtype=torch.uint8)).numpy().tobytes()
    # The ranks that split a layer all hold the same latent cache, so they can share its files.
    all_latent = all(isinstance(each, PagedSpec) and each.latent for each in worker.network.decoder.cache_specs)
    share = worker.rank.pp_rank, 0 if all_latent else worker.rank.tp_rank
    return OffloadWorker(worker.cache, tiers, f"{digest.hex()} {share}", readers, writers)


def _page_facts(spec: ModelSpec, needs: MemoryNeeds, worker: Worker) -> Iterator[object]:
    """Yields all that decides the bytes of a page, besides its tokens and the weights."""
    ops = worker.ops
    yield _FORMAT, version("moonlet"), spec.settings.pages_hash()
    yield ops.name, str(ops.device.type), ops.precision, ops.packer and ops.packer.version
    yield needs.layout.windows, needs.layout.state_pages
    yield sum(piece.placement.backend == "cpu" for piece in needs.weights)
    yield processor_config(spec.checkpoint)
    for checkpoint in _checkpoints(spec, worker.rank.leads):
        yield checkpoint.config
        yield checkpoint.json("model.safetensors.index.json")  # It decides between shards that hold the same tensor.


def _checkpoints(spec: ModelSpec, with_draft: bool) -> list[Checkpoint]:
    return [spec.checkpoint, spec.draft] if with_draft and spec.draft else [spec.checkpoint]


def _uses_disk(settings: EngineConfig) -> bool:
    return bool(settings.cache.prefix_cache_dir and settings.cache.enable_prefix_caching)
