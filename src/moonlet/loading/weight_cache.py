"""Which models get a store of packed weights, where, and what makes it stale."""

import contextlib
import os
import time
from importlib.metadata import version

from moonlet.kernels.interface import Packer
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.weights.cache_folder import CacheFolder
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.store import WeightStore, abandoned

_UNQUANTIZED_BYTES = range(2**30, 4 * 2**30)  # fewer are repacked in a second, and more are not worth a second copy
_OF_A_FILE = (
    *("quantization", "dtype", "quantize_towers", "language_model_only", "speech"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
)
_DAYS_KEPT = 30


def open_store(spec: ModelSpec, rank: int, needs: MemoryNeeds, packer: Packer | None) -> WeightStore | None:
    """One rank of a model at one precision has one file, which a newer revision replaces."""
    settings, checkpoint = spec.settings, spec.checkpoint
    worthwhile = settings.dtype != "float32" and needs.held_bytes in _UNQUANTIZED_BYTES
    if not (packer and settings.weight_cache and (worthwhile or settings.quantization in QUANTIZED)):
        return None
    if settings.load_format == "dummy":
        return None

    folder = CacheFolder.at(settings.weight_cache_dir)
    path = folder.store(checkpoint.origin, (rank, [getattr(settings, name) for name in _OF_A_FILE]))
    with contextlib.suppress(OSError):
        os.utime(path)
    _tidy(folder)

    stats = [(shard.resolve(), shard.stat()) for shard in checkpoint.shards()]
    shards = [(str(shard), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for shard, stat in stats]
    key = ascii((version("moonlet"), shards, checkpoint.config))
    return WeightStore(path, key, packer, [piece.entry for piece in needs.pieces if piece.entry])


def _tidy(folder: CacheFolder) -> None:
    positional = folder.path.glob(f"{'[0-9a-f]' * 32}.weights")  # no release reads these any more
    partial = filter(abandoned, folder.path.glob("tmp*.partial"))
    unused = (store.path for store in folder.stores() if time.time() - store.used > _DAYS_KEPT * 24 * 3600)
    for path in (*positional, *partial, *unused):
        with contextlib.suppress(OSError):
            path.unlink()
