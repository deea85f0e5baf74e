"""Builds the network: first a survey of the headers, then the memory plan, then the weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from moonlet.engine.machine import available_memory, usable_cores
from moonlet.engine.memory import MemoryPlan, plan_memory
from moonlet.engine.weight_cache import locate
from moonlet.errors import LoadError
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.interface import Ops
from moonlet.kernels.reference import Reference
from moonlet.models.family import Family, Network, Wanted
from moonlet.settings import Settings
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.dummy import Dummy
from moonlet.weights.files import read_headers
from moonlet.weights.formats import quantization_of
from moonlet.weights.loader import Loader
from moonlet.weights.source import INT4, INT8, Source, Stored

_QUANTIZED: dict[str | None, torch.dtype] = {"int8": INT8, "int4": INT4}

# Told the bytes loaded so far and in all.
Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class Loaded:
    network: Network
    memory: MemoryPlan
    kernels: str
    threads: int


@dataclass(frozen=True)
class Needs:
    pieces: Sequence[int]  # the bytes of each weight, in the order of loading
    token_bytes: int  # of cache, over all layers
    model_length: int

    @property
    def weight_bytes(self) -> int:
        return sum(self.pieces)


def load(settings: Settings, checkpoint: Checkpoint, family: Family, progress: Progress) -> Loaded:
    threads = settings.threads or usable_cores()
    torch.set_num_threads(threads)
    ops = choose_backend(settings.kernels, settings.dtype == "float32", threads)
    ops.invariant = settings.batch_invariant
    source = _source(settings, checkpoint)
    needs = survey(settings, checkpoint, family, source, ops)
    memory = plan_memory(settings, needs.weight_bytes, needs.token_bytes, needs.model_length, available_memory())
    done = 0

    def report(size: int) -> None:
        nonlocal done
        done += size
        progress(done, memory.weight_bytes)

    cached = settings.weight_cache and settings.quantization in _QUANTIZED and settings.load_format != "dummy"
    with ops.shelved(*locate(settings, checkpoint, needs.pieces), needs.weight_bytes) if cached else nullcontext():
        network = family.network(checkpoint, replace(_loader(settings, source, ops), report=report), _wanted(settings))
    progress(memory.weight_bytes, memory.weight_bytes)
    return Loaded(network, memory, ops.name, threads)


def estimate(settings: Settings, checkpoint: Checkpoint, family: Family) -> Needs:
    """What loading would need, from config.json alone."""
    source = _source(replace(settings, load_format="dummy"), checkpoint)
    return survey(settings, checkpoint, family, source, Reference(settings.dtype == "float32"))


def survey(settings: Settings, checkpoint: Checkpoint, family: Family, source: Source, ops: Ops) -> Needs:
    sizes: list[int] = []
    loader = replace(_loader(settings, source, ops), surveying=True, report=sizes.append)
    try:
        network = family.network(checkpoint, loader, _wanted(settings))
    except KeyError as error:
        raise LoadError(f"The configuration of {checkpoint.name} lacks {error}.") from None
    source.check_all_used()
    config = network.decoder.config
    shapes = network.decoder.cache_shapes + (network.speech.talker.cache_shapes if network.speech else [])
    token_bytes = sum(shape.elements for shape in shapes) * ops.cache_dtype.itemsize
    return Needs(sizes, token_bytes + (4 * config.hidden if config.tap else 0), config.context_length)


def _loader(settings: Settings, source: Source, ops: Ops) -> Loader:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    return Loader(source, ops, dtype, _QUANTIZED.get(settings.quantization))


def _wanted(settings: Settings) -> Wanted:
    return Wanted(not settings.language_model_only, settings.quantize_towers, settings.speech)


def _source(settings: Settings, checkpoint: Checkpoint) -> Source:
    stored = quantization_of(checkpoint.config)
    if settings.quantization not in (None, *_QUANTIZED, stored.get("quant_method")):
        actual = stored.get("quant_method", "not quantized")
        raise LoadError(f"--quantization is {settings.quantization}, but {checkpoint.name} is {actual}.")
    if settings.load_format == "dummy":
        return Dummy(stored, settings.seed or 0)
    return Stored(read_headers(checkpoint.shards()), stored)
