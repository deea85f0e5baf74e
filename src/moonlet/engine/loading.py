"""Builds the network: first a survey of the headers, then the memory plan, then the weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moonlet.engine.machine import available_memory, usable_cores
from moonlet.engine.memory import MemoryPlan, plan_memory
from moonlet.errors import LoadError
from moonlet.kernels.choose import choose_backend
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


def load(settings: Settings, checkpoint: Checkpoint, family: Family, progress: Progress) -> Loaded:
    threads = settings.threads or usable_cores()
    torch.set_num_threads(threads)
    ops = choose_backend(settings.kernels, settings.dtype == "float32", threads)
    ops.invariant = settings.batch_invariant
    loader = Loader(
        _source(settings, checkpoint),
        ops,
        dtype=None if settings.dtype == "auto" else getattr(torch, settings.dtype),
        quantized=_QUANTIZED.get(settings.quantization),
    )

    wanted = Wanted(not settings.language_model_only, settings.quantize_towers, settings.speech)
    sizes: list[int] = []
    try:
        survey = family.network(checkpoint, replace(loader, surveying=True, report=sizes.append), wanted)
    except KeyError as error:
        raise LoadError(f"The configuration of {checkpoint.name} lacks {error}.") from None
    loader.source.check_all_used()
    decoder = survey.decoder
    shapes = decoder.cache_shapes + (survey.speech.talker.cache_shapes if survey.speech else [])
    tap_bytes = 4 * decoder.config.hidden if decoder.config.tap else 0
    token_bytes = sum(shape.elements for shape in shapes) * ops.cache_dtype.itemsize + tap_bytes
    memory = plan_memory(settings, sum(sizes), token_bytes, decoder.config.context_length, available_memory())

    done = 0

    def report(size: int) -> None:
        nonlocal done
        done += size
        progress(done, memory.weight_bytes)

    return Loaded(family.network(checkpoint, replace(loader, report=report), wanted), memory, ops.name, threads)


def _source(settings: Settings, checkpoint: Checkpoint) -> Source:
    stored = quantization_of(checkpoint.config)
    if settings.quantization not in (None, *_QUANTIZED, stored.get("quant_method")):
        actual = stored.get("quant_method", "not quantized")
        raise LoadError(f"--quantization is {settings.quantization}, but {checkpoint.name} is {actual}.")
    if settings.load_format == "dummy":
        return Dummy(stored, settings.seed or 0)
    return Stored(read_headers(checkpoint.shards()), stored)
