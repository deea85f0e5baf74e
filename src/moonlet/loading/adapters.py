"""Checks an adapter against the whole network before any rank sees it, so that it is applied whole or refused."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import Ops
from moonlet.kernels.reference import Reference
from moonlet.layers.decoder import Decoder
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.files import Files, split_model_name
from moonlet.weights.hugging_face import HuggingFaceCheckpoint
from moonlet.weights.loader import Loader
from moonlet.weights.lora.factors import FactorIndex, Factors
from moonlet.weights.lora.opening import base_of, files_on_disk, is_hub_name
from moonlet.weights.lora.peft import CONFIG_FILE, read_adapter
from moonlet.weights.lora.sites import AdapterSites, SiteKind
from moonlet.weights.policy import Policy
from moonlet.weights.source import Source
from moonlet.weights.update import WeightUpdate

_SAVED_TABLE = re.compile(r".*\.(embed_tokens|lm_head)(\.base_layer)?\.weight")
# torch does work of up to this size on the calling thread, and so starts no second pool of threads.
_ELEMENTS_AT_ONCE = 2**15
_ROUNDING = 2**-7  # twice the relative error of bfloat16
_QUANTIZATION_ERROR = 0.35  # of a row's length. Four bits lose about a tenth, and an unrelated row differs by 1.4
# What the names of quantized checkpoints add to their original's.
_FORMAT_SUFFIX = re.compile(
    r"[-_.](awq|gptq|gguf|bnb|unsloth|quantized|autoround|bf16|(nv|mx)?fp\d|int\d|\d-?bit|w\d+a\d+)(?![a-z]).*"
)


class CheckedAdapter(NamedTuple):
    factors: dict[str, Factors]
    digest: str
    kinds: set[SiteKind]  # of the sites that it updates


def new_sites(settings: EngineConfig, policy: Policy, ops: Ops) -> AdapterSites | None:
    """Returns what a rank's loader collects the sites in, or None if no adapters are served."""
    if not settings.lora.enabled:
        return None
    if settings.parallel.shares_experts:
        raise LoadError("LoRA adapters do not work with data-parallel engines that share their experts.")
    max_rows = settings.scheduler.max_rows(policy.platform.gpu_kernels)
    return AdapterSites(ops, settings.lora.slots, max_rows, policy.adapter_dtype)


class AdapterChecker:
    """It builds the whole network without its weights, so its verdict does not depend on how ranks split that."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.update: WeightUpdate | None = None  # the weights that are served, if they have been updated

    def remember_base(self) -> None:
        """Reads what the checks need of the base now, since its files may be replaced or deleted later."""
        if self._spec.has_dummy_weights or self._spec.checkpoint.needs_download:  # Its engines may all be elsewhere.
            return
        with suppress(LoadError, OSError):  # The first adapter will meet the same error.
            _ = self._first_gains

    def read(self, files: Files) -> CheckedAdapter:
        if self._spec.pooling:
            raise LoadError(
                f"{self._spec.checkpoint.name} pools, and so takes no adapters; merge {files.name} into it."
            )
        adapter = read_adapter(files)
        self._check_base(files)
        limit = self._spec.settings.lora.max_lora_rank
        highest = max(adapter.factors.values(), key=lambda factors: factors.rank)
        if limit and highest.rank > limit:
            raise LoadError(f"{highest.saved_name} has rank {highest.rank}, and --max-lora-rank is {limit}.")

        places = self._find_places(adapter.factors, files.name)
        left_over = [factors.saved_name for factors in adapter.factors.values() if factors not in places]
        left_over += [name for name, values in adapter.others.items() if not self._repeats_base(name, values)]
        if left_over:
            others = f" and {len(left_over) - 1:,} more" if len(left_over) > 1 else ""
            raise LoadError(
                f"{files.name} holds {min(left_over)}{others}, which {self._spec.checkpoint.name} has no place for. "
                "An adapter is applied whole or not at all; merge this one into its base."
            )
        return CheckedAdapter(adapter.factors, adapter.digest, set(places.values()))

    @cached_property
    def _source(self) -> Source:
        return self._spec.source()

    @cached_property
    def _first_gains(self) -> NDArray[Any] | None:
        return self._last_gains(self._source)

    def _updated_sources(self) -> list[Source]:
        """An adapter may have been made for the first weights, or for those of the last update."""
        if self.update:
            with suppress(LoadError, OSError):  # The trainer may have deleted its files.
                return [self.update.source(self._spec.checkpoint)]
        return []

    @cached_property
    def _decoder(self) -> Decoder:
        policy = Policy.of(self._spec.settings, gpu=False)
        ops = Reference(policy.precision)
        sites = AdapterSites(ops, num_slots=1, max_rows=1, dtype=torch.float32)
        loader = Loader(self._source, policy, dict.fromkeys(("cpu", "gpu"), ops), surveying=True, adapters=sites)
        return self._spec.build(loader).decoder

    def _find_places(self, factors: dict[str, Factors], name: str) -> dict[Factors, SiteKind]:
        sites = self._decoder.adapters
        assert sites
        index = FactorIndex(factors)
        places = {}
        matrices_reached: dict[Factors, set[int | None]] = {}
        for site in sites.sites:
            for match in filter(None, (index.find(part) for parts in site.stack for part in parts)):
                if match.factors.looks_up != (site.kind == "embedding"):
                    continue
                if not match.fits:
                    raise LoadError(
                        f"{name} was made for another base: {match.factors.saved_name} updates a weight of shape "
                        f"{list(match.factors.shape)}, and {self._spec.checkpoint.name}'s is {list(match.part.shape)}."
                    )
                places[match.factors] = site.kind
                matrices_reached.setdefault(match.factors, set()).add(match.part.index)
        for each, reached in matrices_reached.items():
            if len(each.shape) == 3 and len(reached) < each.shape[0]:
                del places[each]
        for match in filter(None, map(index.find, sites.partly_covered)):
            places.pop(match.factors, None)
        return places

    def _check_base(self, files: Files) -> None:
        """Two models of one shape are told apart by their last norm, which quantizing leaves alone, or else by name."""
        name, revision = base_of(files)
        if name is None or self._spec.has_dummy_weights:
            return
        served = self._spec.settings.model
        served_name, _ = split_model_name(self._spec.checkpoint.name)
        known_gains = self._first_gains, *map(self._last_gains, self._updated_sources())
        own_gains = [gains for gains in known_gains if gains is not None]
        base_gains = next(self._gains_on_disk(name, revision, served.download_dir), None)
        if own_gains and base_gains is not None:
            differs = not any(np.allclose(gains, base_gains, _ROUNDING, 1e-6) for gains in own_gains)
        else:
            differs = is_hub_name(name) and is_hub_name(served_name) and _original(name) != _original(served_name)
        if differs:
            raise LoadError(
                f"{files.name} was made for another base, {name}, and the model is {self._spec.checkpoint.name}. "
                f"If it is meant for this one, correct base_model_name_or_path in its {CONFIG_FILE}."
            )

    def _gains_on_disk(self, name: str, revision: str | None, download_dir: str | None) -> Iterator[NDArray[Any]]:
        for files in files_on_disk(name, revision, download_dir):
            with suppress(LoadError):
                if (gains := self._last_gains(HuggingFaceCheckpoint(files).source())) is not None:
                    yield gains

    def _last_gains(self, source: Source) -> NDArray[Any] | None:
        decoder = self._decoder
        try:
            stored = source.tensor(f"{decoder.prefix}{decoder.config.body}.norm.weight", (decoder.config.hidden,))
            return stored.read().float().numpy().copy()  # What is read may be a mapping of the file.
        except (LoadError, OSError):
            return None

    def _repeats_base(self, name: str, values: NDArray[Any]) -> bool:
        """Beside an update to the embedding or the head, PEFT saves the base's own table, which changes nothing."""
        if any(self._repeats_table(source, name, values) for source in self._updated_sources()):
            return True
        try:
            return self._repeats_table(self._source, name, values)
        except (OSError, ValueError):  # A file that has become shorter cannot be mapped.
            raise LoadError(
                f"The adapter holds {name}, which cannot be compared with the base's, since the files of "
                f"{self._spec.checkpoint.name} have changed or are gone. Save it with save_embedding_layers=False."
            ) from None

    def _repeats_table(self, source: Source, name: str, values: NDArray[Any]) -> bool:
        table = _SAVED_TABLE.fullmatch(name)
        config = self._decoder.config
        shape = config.vocabulary, config.hidden
        if table is None or values.shape != shape:
            return False
        module = f"{self._decoder.prefix}{config.head}"
        if table[1] == "embed_tokens" or not source.has(module):
            module = f"{self._decoder.prefix}{config.body}.{config.embedding}"
        stored = source.matrix(module, shape)
        tolerance = _QUANTIZATION_ERROR if stored.format.quantized else _ROUNDING
        step = max(1, _ELEMENTS_AT_ONCE // config.hidden)
        for start in range(0, len(values), step):
            rows = slice(start, min(start + step, len(values)))
            errors = np.linalg.norm(stored.read(rows).float().numpy() - values[rows], axis=1)
            if (errors > tolerance * np.linalg.norm(values[rows], axis=1) + 1e-6).any():
                return False
        return True


def _original(hub_name: str) -> str:
    """Returns the name of a model without its owner's, and without what says how it is quantized."""
    return _FORMAT_SUFFIX.sub("", hub_name.partition("/")[2].lower())
