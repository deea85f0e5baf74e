"""Which models get a store of packed weights, where, and what makes it stale."""

from importlib.metadata import version

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.tuning import STREAMED_BYTES, tune
from moonlet.kernels.interface import EXACT, Ops, Packer
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.weights.policy import ON_CPU, ON_DISK, QUANTIZED
from moonlet.weights.store import WeightStore
from moonlet.weights.store_files import StoreFolder

_UNQUANTIZED_BYTES = range(2**28, 4 * 2**30)  # fewer are repacked in no time, and more are not worth a second copy


def tune_kernels(settings: EngineConfig, needs: MemoryNeeds, ops: Ops) -> None:
    """The result is kept beside the stores. A model that the processor's caches hold is not worth the wait."""
    if isinstance(ops, Native) and ops.precision != EXACT and needs.bytes_at(ON_CPU) >= STREAMED_BYTES:
        tune(ops, StoreFolder(settings.model.weight_cache_dir).path if settings.model.weight_cache else None)


def open_store(spec: ModelSpec, rank: int, needs: MemoryNeeds, packer: Packer | None) -> WeightStore | None:
    """One rank of a model at one precision has one file, which a newer revision replaces.

    Replicas have a file each too: a mapped page lies in the memory of one socket.
    """
    settings, checkpoint = spec.settings, spec.checkpoint
    dummy, on_disk = settings.model.load_format == "dummy", sum(piece.placement == ON_DISK for piece in needs.pieces)
    if on_disk and not packer:
        raise LoadError("Experts on disk need the native kernels; reinstall moonlet with a C++ compiler.")
    worthwhile = settings.model.dtype != "float32" and needs.bytes_at(ON_CPU) in _UNQUANTIZED_BYTES
    worthwhile = settings.model.weight_cache and not dummy and (worthwhile or settings.model.quantization in QUANTIZED)
    if not (packer and (on_disk or worthwhile)):
        return None

    identity = checkpoint.origin, rank, settings.weights_hash()
    apart = ("dummy",) * dummy + ("beside a GPU",) * (needs.home != ON_CPU)
    path = StoreFolder(settings.model.weight_cache_dir).use((*identity, *apart))
    stats = [(shard.resolve(), shard.stat()) for shard in ([] if dummy else checkpoint.shards())]
    shards = [(str(shard), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for shard, stat in stats]
    key = ascii((version("moonlet"), shards or settings.sampling.seed or 0, checkpoint.config))
    # Experts come last, so that one file serves whether they are mapped or not.
    pieces = sorted(needs.pieces, key=lambda piece: piece.layer is not None)
    entries = [piece.entry for piece in pieces if piece.entry and piece.placement.backend == "cpu"]
    return WeightStore(path, checkpoint.origin, key, packer, entries, on_disk)
