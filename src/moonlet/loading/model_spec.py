"""What is to be loaded, and what a rank's share of it needs, found by building it without reading a weight."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.inputs.media.reader import MediaReader
from moonlet.kernels.interface import CPU
from moonlet.kernels.reference import Reference
from moonlet.loading.draft import open_draft, with_draft
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.prompter import Prompter
from moonlet.models.registry import family_of
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader, Piece
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import QUANTIZED, Offload, Placement, Policy, Role
from moonlet.weights.rank import Rank
from moonlet.weights.source import Source
from moonlet.weights.units import size

log = logging.getLogger(__name__)

# vLLM's --quantization also names its kernels.
_METHODS_BY_KERNEL = {
    "gptq_marlin": ("gptq",),
    "awq_marlin": ("awq",),
    "moe_wna16": ("gptq", "awq"),
    "modelopt_fp4": ("modelopt",),
    "inc": ("auto-round",),
}


@dataclass(frozen=True)
class MemoryNeeds:
    home: Placement
    pieces: Sequence[Piece]  # in the order of loading
    token_bytes: int  # of cache, over all layers
    model_length: int
    hidden: int = 0
    encoder_bytes: int = 0
    offload: Offload = Offload()  # noqa: RUF009, since it is a tuple

    def under(self, offload: Offload) -> "MemoryNeeds":
        policy = Policy(self.home, offload=offload)
        pieces = [piece._replace(placement=policy.placement(piece.layer)) for piece in self.pieces]
        return replace(self, pieces=pieces, offload=offload)

    def bytes_at(self, placement: Placement) -> int:
        return sum(piece.held for piece in self.pieces if piece.placement == placement)

    @property
    def held_bytes(self) -> int:
        """In the memory that also holds the cache."""
        held = sum(piece.held for piece in self.pieces if piece.placement.memory == self.home.memory)
        return held + self.offload.cache_bytes * (self.home.memory == "ram")

    @property
    def moved_bytes(self) -> int:
        return sum(piece.held for piece in self.pieces if piece.placement != self.home)

    @cached_property
    def expert_bytes(self) -> list[int]:
        """The routed experts of each layer, up to the last that has any."""
        routed = [(piece.layer, piece.held) for piece in self.pieces if piece.layer is not None]
        layers = range(max((layer + 1 for layer, _ in routed), default=0))
        return [sum(held for layer, held in routed if layer == number) for number in layers]

    @property
    def weight_bytes(self) -> int:
        return sum(piece.proper for piece in self.pieces)

    @property
    def read_bytes(self) -> float:
        return sum(piece.read for piece in self.pieces)


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a rank builds."""

    settings: EngineConfig
    checkpoint: Checkpoint
    family: Family
    draft: Checkpoint | None = None

    @classmethod
    def of(cls, settings: EngineConfig, update: bool = True) -> "ModelSpec":
        checkpoint = open_checkpoint(settings, update)
        return cls(settings, checkpoint, family_of(checkpoint), open_draft(settings, update))

    def __post_init__(self) -> None:
        stored, asked = self.checkpoint.quantization, self.settings.model.quantization
        if asked not in (None, *QUANTIZED, stored) and stored not in _METHODS_BY_KERNEL.get(str(asked), ()):
            raise LoadError(f"--quantization is {asked}, but {self.checkpoint.name} is {stored or 'not quantized'}.")

    def changed(self, **settings: object) -> "ModelSpec":
        return replace(self, settings=self.settings.with_flags(**settings))

    def rank(self, number: int) -> Rank:
        settings, (dp_rank, number) = self.settings, divmod(number, self.settings.parallel.ranks)
        tp_size, pp_size = settings.parallel.tensor_parallel_size, settings.parallel.pipeline_parallel_size
        rank = Rank(number % tp_size, tp_size, number // tp_size, pp_size, settings.parallel.enable_expert_parallel)
        return (
            replace(rank, dp_rank=dp_rank, dp_size=settings.parallel.data_parallel_size)
            if settings.parallel.shares_experts
            else rank
        )

    def source(self, device: torch.device = CPU) -> Source:
        if self.settings.model.load_format == "dummy":
            return self.checkpoint.dummy(self.settings.sampling.seed or 0, device)
        self.checkpoint.shards()
        return self.checkpoint.source()

    def build(self, loader: Loader) -> Network:
        wanted = Wanted(not self.settings.model.language_model_only, self.settings.model.speech)
        with self._reading_config(self.checkpoint):
            network = self.family.network(self.checkpoint, loader, wanted)
        if self.draft is None:
            return network
        with self._reading_config(self.draft):
            return with_draft(network, self.draft, loader, self.settings.model.load_format == "dummy")

    def prompter(self, reader: MediaReader) -> Prompter:
        with self._reading_config(self.checkpoint):
            return self.family.prompter(self.checkpoint, reader)

    def survey(self, source: Source, policy: Policy, rank: int = 0, quick: bool = False) -> MemoryNeeds:
        """It also checks names and shapes against the source: all of them, unless it is `quick`."""
        pieces: list[Piece] = []
        backends = dict.fromkeys(("cpu", "gpu"), Reference(policy.precision))
        quick = quick or self.settings.model.load_format == "dummy"
        loader = Loader(source, policy, backends, self.rank(rank), surveying=True, estimating=quick)
        network = self.build(replace(loader, report=pieces.append))
        if self.settings.parallel.shares_experts and not any(piece.role == Role.ROUTER for piece in pieces):
            raise LoadError(
                f"{self.checkpoint.name} has no experts to share. Without --enable-expert-parallel or "
                "--enable-dp-attention, --data-parallel-size runs whole replicas."
            )
        if not quick:
            source.check_all_used()
        if not (quick or rank):
            for notice in *self.checkpoint.notices, *widening(pieces):
                log.warning(notice)
        config, speech = network.decoder.config, network.speech
        decoders = network.decoder, network.draft, speech.talker if speech else None
        shapes = [shape for decoder in decoders if decoder for shape in decoder.cache_shapes]
        token_bytes = sum(shape.elements for shape in shapes) * policy.precision.cache.itemsize
        if policy.home.backend == "cpu" and policy.precision.cache.itemsize == 1:
            token_bytes += sum(8 * shape.heads for shape in shapes if not shape.latent)  # two float32 scales
        token_bytes += 4 * config.hidden if speech else 0
        return MemoryNeeds(
            policy.home, pieces, token_bytes, config.context_length, config.hidden, network.encoder_bytes
        )

    def estimate(self, policy: Policy, rank: int = 0) -> MemoryNeeds:
        """Without a download: from the headers, or else from config.json."""
        source = self.source() if self.settings.model.load_format == "dummy" else self.checkpoint.outline
        return self.survey(source, policy, rank, quick=True)

    @contextmanager
    def _reading_config(self, checkpoint: Checkpoint) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise LoadError(f"The configuration of {checkpoint.name} lacks {error}.") from None


def widening(pieces: Sequence[Piece]) -> Iterator[str]:
    """A line on what it costs, unless that is slight, as for the matrices that latent attention needs transposed."""
    widened = [piece for piece in pieces if piece.widened_from and piece.proper]
    held, stored = sum(piece.held for piece in widened), sum(piece.proper for piece in widened)
    if held - stored > sum(piece.held for piece in pieces) / 100:
        names = ", ".join(sorted({name for piece in widened for name in piece.widened_from}))
        yield (
            f"Some {names} weights have no kernel as they are stored, so they are widened: "
            f"{size(stored)} on disk take {size(held)} of memory."
        )
