"""Which models get a store of packed weights, where, and what makes it stale."""

from importlib.metadata import version

from moonlet.kernels.interface import Packer
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.store import WeightStore
from moonlet.weights.store_files import StoreFolder

_UNQUANTIZED_BYTES = range(2**30, 4 * 2**30)  # fewer are repacked in a second, and more are not worth a second copy
_OF_A_FILE = (
    *("quantization", "dtype", "quantize_towers", "language_model_only", "speech"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
)


def open_store(spec: ModelSpec, rank: int, needs: MemoryNeeds, packer: Packer | None) -> WeightStore | None:
    """One rank of a model at one precision has one file, which a newer revision replaces.

    Replicas have a file each too: a mapped page lies in the memory of one socket.
    """
    settings, checkpoint = spec.settings, spec.checkpoint
    worthwhile = settings.dtype != "float32" and needs.held_bytes in _UNQUANTIZED_BYTES
    if not (packer and settings.weight_cache and (worthwhile or settings.quantization in QUANTIZED)):
        return None
    if settings.load_format == "dummy":
        return None

    identity = checkpoint.origin, rank, [getattr(settings, name) for name in _OF_A_FILE]
    shared = (settings.data_parallel_size,) * settings.shares_experts
    path = StoreFolder(settings.weight_cache_dir).use((*identity, *shared))
    stats = [(shard.resolve(), shard.stat()) for shard in checkpoint.shards()]
    shards = [(str(shard), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for shard, stat in stats]
    key = ascii((version("moonlet"), shards, checkpoint.config))
    return WeightStore(path, checkpoint.origin, key, packer, [piece.entry for piece in needs.pieces if piece.entry])
