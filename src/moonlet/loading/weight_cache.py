"""Which repacked weights are cached, where, and what makes that cache stale."""

import contextlib
import hashlib
import os
import time
from importlib.metadata import version
from pathlib import Path

from moonlet.loading.model_spec import QUANTIZED
from moonlet.settings import Settings
from moonlet.weights.checkpoint import Checkpoint

_UNUSED_SECONDS = 30 * 24 * 3600
_UNQUANTIZED_BYTES = range(2**30, 4 * 2**30)  # fewer are repacked in a second, and more are not worth a second copy


def is_cached(settings: Settings, size: int) -> bool:
    """For weights of `size` bytes on a CPU."""
    if not settings.weight_cache or settings.load_format == "dummy":
        return False
    return settings.quantization in QUANTIZED or (settings.dtype != "float32" and size in _UNQUANTIZED_BYTES)


def locate(settings: Settings, checkpoint: Checkpoint, rank: int, layout: object) -> tuple[Path, str]:
    """The file and its key. One rank of a model at one precision has one file, which a newer revision replaces."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(settings.weight_cache_dir).expanduser() if settings.weight_cache_dir else home / "moonlet"
    model = str(checkpoint.folder.resolve()) if Path(settings.model).is_dir() else settings.model
    precision = (
        settings.quantization,
        settings.dtype,
        settings.quantize_towers,
        settings.language_model_only,
        settings.speech,
        (rank, settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.enable_expert_parallel),
    )
    path = folder / f"{_digest(model, precision)[:32]}.weights"

    with contextlib.suppress(OSError):
        os.utime(path)
    for other in [*folder.glob("*.weights"), *folder.glob("tmp*.partial")]:
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                other.unlink()

    stats = [(shard.resolve(), shard.stat()) for shard in checkpoint.shards()]
    shards = [(str(shard), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for shard, stat in stats]
    return path, _digest(version("moonlet"), shards, checkpoint.config, precision, layout)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
