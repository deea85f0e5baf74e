"""Decides which models get a store of packed weights, where it is, and what makes it stale."""

from importlib.metadata import version

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.tuning import STREAMED_BYTES, tune
from moonlet.kernels.interface import EXACT, Ops, Packer
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.weights.loader import WeightInfo
from moonlet.weights.policy import ON_CPU, ON_DISK, QUANTIZED
from moonlet.weights.store import WeightStore
from moonlet.weights.store_files import StoreFolder

# Weights that are not quantized while loading are cached only at these sizes. Smaller ones are repacked in no time,
# and larger ones are not worth a second copy on the disk.
_UNQUANTIZED_BYTES = range(2**28, 4 * 2**30)


def tune_kernels(settings: EngineConfig, needs: MemoryNeeds, ops: Ops) -> None:
    """The result is kept beside the stores. A model that fits the processor's caches is not worth the wait."""
    if isinstance(ops, Native) and ops.precision != EXACT and needs.bytes_at(ON_CPU) >= STREAMED_BYTES:
        folder = StoreFolder(settings.model.weight_cache_dir).path if settings.model.weight_cache else None
        tune(ops, folder)


def open_store(spec: ModelSpec, rank: int, needs: MemoryNeeds, packer: Packer | None) -> WeightStore | None:
    """Each rank of a model has one file for each precision, which is replaced when the weights change.

    Data-parallel replicas have a file each too, because a mapped page lies in the memory of only one socket.
    """
    settings = spec.settings
    checkpoint = spec.checkpoint
    entries_on_disk = sum(weight.placement == ON_DISK for weight in needs.weights)
    if entries_on_disk and not packer:
        raise LoadError("Experts on disk need the native kernels; reinstall moonlet with a C++ compiler.")
    if not packer or not _needs_store(spec, needs):
        return None

    identity: tuple[object, ...] = (checkpoint.origin, rank, settings.weights_hash())
    if spec.has_dummy_weights:
        identity += ("dummy",)
    if needs.platform.gpu_kernels:
        identity += ("beside a GPU",)
    path = StoreFolder(settings.model.weight_cache_dir).use(identity)

    weights = (settings.sampling.seed or 0, checkpoint.config) if spec.has_dummy_weights else checkpoint.fingerprint()
    key = ascii((version("moonlet"), weights))
    # Experts come last, so that one file serves whether they are mapped or read on demand.
    ordered = sorted(_stored_weights(needs), key=lambda weight: weight.layer is not None)
    entries = [weight.entry for weight in ordered if weight.entry]
    return WeightStore(path, checkpoint.origin, key, packer, entries, entries_on_disk)


def store_bytes(spec: ModelSpec, needs: MemoryNeeds) -> int:
    """Returns about how much disk a rank's store takes."""
    return sum(weight.nbytes for weight in _stored_weights(needs)) if _needs_store(spec, needs) else 0


def _stored_weights(needs: MemoryNeeds) -> list[WeightInfo]:
    return [weight for weight in needs.weights if weight.entry and weight.placement.backend == "cpu"]


def _needs_store(spec: ModelSpec, needs: MemoryNeeds) -> bool:
    if needs.bytes_at(ON_DISK):
        return True
    model = spec.settings.model
    if not model.weight_cache or spec.has_dummy_weights:
        return False
    if model.quantization in QUANTIZED:
        return True
    return model.dtype != "float32" and needs.bytes_at(ON_CPU) in _UNQUANTIZED_BYTES
