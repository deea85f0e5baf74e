"""Which tiers a rank's prefix cache has beyond its memory, and what makes their pages stale."""

import hashlib
from collections.abc import Iterator
from importlib.metadata import version

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.mesh import Mesh
from moonlet.loading.machine import available_memory
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.models.processor_files import processor_config
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.units import size
from moonlet.worker.executor import Executor
from moonlet.worker.tiers.cache_pages import CachePages
from moonlet.worker.tiers.disk import DiskTier
from moonlet.worker.tiers.mover import Mover, Ranks
from moonlet.worker.tiers.tier import HostTier, PageTier

_FORMAT = 1  # of the pages' keys and files


def open_tiers(settings: EngineConfig, gpu: bool, local_ranks: int) -> list[PageTier]:
    """The quickest first. Call this before loading, so that a mistake shows before the long wait."""
    tiers: list[PageTier] = []
    if gpu and (share := settings.offloading_bytes):
        if (wanted := share * local_ranks) > (available := available_memory()):
            raise LoadError(f"--kv-offloading-size needs {size(wanted)} of RAM, and {size(available)} is available.")
        tiers.append(HostTier(share))
    if settings.cache.prefix_cache_dir and settings.cache.enable_prefix_caching:
        tiers.append(DiskTier(settings.cache.prefix_cache_dir, settings.cache.prefix_cache_size))
    return tiers


def open_mover(
    spec: ModelSpec, needs: MemoryNeeds, executor: Executor, tiers: list[PageTier], mesh: Mesh | None
) -> Mover:
    """A page depends on what every rank computes, so each rank's identity is that of them all."""
    decoder, rank = executor.decoder, executor.decoder.rank
    digest, ranks = hashlib.sha256(ascii(list(_facts(spec, needs, executor))).encode()).digest(), Ranks()
    if mesh and spec.settings.parallel.ranks > 1:
        readers, writers = mesh.host_group("readers"), mesh.host_group("writers")
        digest = readers.gather(torch.tensor(list(digest), dtype=torch.uint8)).numpy().tobytes()
        ranks = Ranks(executor.announce, readers, writers)
    # The ranks that split a layer all hold the same latent cache, so they can share its files.
    share = rank.pp_rank, 0 if all(shape.latent for shape in decoder.cache_shapes) else rank.tp_rank
    return Mover(CachePages(executor.page_views), tiers, f"{digest.hex()} {share}", ranks)


def _facts(spec: ModelSpec, needs: MemoryNeeds, executor: Executor) -> Iterator[object]:
    settings, ops = spec.settings, executor.decoder.ops
    yield _FORMAT, version("moonlet"), settings.pages_hash()
    yield ops.name, ops.device.type, ops.precision, ops.packer and ops.packer.version
    yield sum(piece.placement.backend == "cpu" for piece in needs.pieces), processor_config(spec.checkpoint)
    for checkpoint in filter(None, [spec.checkpoint, spec.draft if executor.decoder.rank.leads else None]):
        yield (
            checkpoint.config,
            (settings.sampling.seed or 0) if settings.model.load_format == "dummy" else _weights(checkpoint),
        )


def _weights(checkpoint: Checkpoint) -> list[object]:
    """The Hub's client names a file after the hash of its contents, so those are known on any machine."""
    files = [(path := shard.resolve(), path.stat()) for shard in checkpoint.shards()]
    return [
        path.name if path.parent.name == "blobs" else (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in files
    ]
