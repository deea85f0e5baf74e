"""Which models get a store of packed weights, where, and what makes it stale."""

import contextlib
import os
import time
from importlib.metadata import version
from pathlib import Path
from uuid import NAMESPACE_URL, uuid5

from moonlet.kernels.interface import Packer
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.store import WeightStore

_UNQUANTIZED_BYTES = range(2**30, 4 * 2**30)  # fewer are repacked in a second, and more are not worth a second copy
_NAME = "[0-9a-f]" * 32
# How many days a file is kept unused. A partial one was left by a start that was killed, and no
# release reads `.weights` any more.
_DAYS_KEPT = {f"{_NAME}.store": 30, "tmp*.partial": 1, f"{_NAME}.weights": 0}
_OF_A_FILE = (
    *("quantization", "dtype", "quantize_towers", "language_model_only", "speech"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
)


def open_store(spec: ModelSpec, rank: int, needs: MemoryNeeds, packer: Packer | None) -> WeightStore | None:
    """One rank of a model at one precision has one file, which a newer revision replaces."""
    settings, checkpoint = spec.settings, spec.checkpoint
    worthwhile = settings.dtype != "float32" and needs.held_bytes in _UNQUANTIZED_BYTES
    if not (packer and settings.weight_cache and (worthwhile or settings.quantization in QUANTIZED)):
        return None
    if settings.load_format == "dummy":
        return None

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(settings.weight_cache_dir).expanduser() if settings.weight_cache_dir else home / "moonlet"
    name = uuid5(NAMESPACE_URL, ascii((checkpoint.origin, rank, [getattr(settings, name) for name in _OF_A_FILE]))).hex
    with contextlib.suppress(OSError):
        os.utime(path := folder / f"{name}.store")
    for pattern, days in _DAYS_KEPT.items():
        for other in folder.glob(pattern):
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > days * 24 * 3600:
                    other.unlink()

    stats = [(shard.resolve(), shard.stat()) for shard in checkpoint.shards()]
    shards = [(str(shard), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for shard, stat in stats]
    key = ascii((version("moonlet"), shards, checkpoint.config))
    return WeightStore(path, key, packer, [piece.entry for piece in needs.pieces if piece.entry])
