"""Hands a network its weights by name. They are sliced, quantized and packed one matrix at a time.

A network is built twice. The first time its loader only surveys: it checks every name and shape against the files'
headers and adds up the memory, so that a fault shows before the long wait.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonlet.distributed.rank import Rank
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.gpu.staging import staged
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.lora.sites import AdapterSite, AdapterSites, SiteKind
from moonlet.weights.mapping import file_backed_copy
from moonlet.weights.part import ALL as ALL
from moonlet.weights.part import Part as Part
from moonlet.weights.part import flattened
from moonlet.weights.policy import FormatChoice, Placement, Policy, Role
from moonlet.weights.read_failures import ReadFailures
from moonlet.weights.records import Records
from moonlet.weights.registry import WeightRegistry
from moonlet.weights.routing_log import RoutingLog
from moonlet.weights.source import DerivedTensor, Shape, Source, StoredTensor, format_name
from moonlet.weights.store import StoreEntry, WeightStore
from moonlet.weights.super_weights import round_plainly

_WIDENING_THRESHOLD = 1.12  # a format that takes at most this many times the stored bytes does not count as widened

Stack = Sequence[Sequence[Part]]  # matrices of one shape, such as a layer's experts; each joins its parts' outputs


class WeightInfo(NamedTuple):
    """What one weight costs."""

    nbytes: int  # in memory
    essential_bytes: int  # without what widening adds; 0 for a duplicate
    read_bytes: float  # read for one decoded token, on average
    placement: Placement
    entry: StoreEntry | None = None  # set for matrices, which are packed
    widened_from: tuple[str, ...] = ()  # the names of the stored formats that could not be kept
    role: Role = Role.LINEAR
    layer: int | None = None  # set for routed experts, which may be offloaded
    format_name: str | None = None  # such as "int4"; None for norms and biases
    table_bytes: int = 0  # of a table that takes no memory, since its rows are read from the checkpoint's files


@dataclass(frozen=True)
class Loader:
    """A loader is immutable. `at`, `with_role` and their like return one for a part of the network."""

    source: Source
    policy: Policy
    backends: Mapping[str, Ops]  # by `Placement.backend`
    rank: Rank = field(default_factory=Rank)
    store: WeightStore | None = None
    expert_cache: Any = None  # the loader only hands this on to the MoE layers, which share it
    read_failures: ReadFailures = field(default_factory=ReadFailures)
    surveying: bool = False
    estimating: bool = False  # a quick survey, which takes all of a layer's experts to be like the first
    report: Callable[[WeightInfo], object] = lambda weight: None
    role: Role = Role.LINEAR
    read_share: float = 1.0  # the share of these weights that one decoded token reads
    duplicate: bool = False  # the same weights are also loaded in another format or split
    prefix: str = ""
    layer: int | None = None  # counted from the rank's first layer
    adapters: AdapterSites | None = None  # set if LoRA adapters are served
    routing_log: RoutingLog | None = None  # set if the routed experts are reported
    registry: WeightRegistry | None = None

    @property
    def placement(self) -> Placement:
        return self.policy.placement(self._expert_layer)

    @property
    def ops(self) -> Ops:
        return self.backends[self.placement.backend]

    @property
    def _expert_layer(self) -> int | None:
        return self.layer if self.role is Role.EXPERT else None

    def at(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_layer(self, number: int | None) -> "Loader":
        return replace(self, layer=number)

    def with_role(self, role: Role) -> "Loader":
        source = self.source.unquantized() if role.stored_as_floats else self.source
        return replace(self, role=role, source=source)

    def with_read_share(self, share: float) -> "Loader":
        return replace(self, read_share=self.read_share * share)

    def as_duplicate(self) -> "Loader":
        return replace(self, duplicate=True)

    def unsharded(self) -> "Loader":
        """Returns the loader for a part that is not split over ranks, and that decoding text does not read."""
        return replace(self.beside_decoder(), rank=Rank(), read_share=0)

    def beside_decoder(self) -> "Loader":
        """Returns the loader for a part whose rows are not those of the decoder's steps, such as a draft model."""
        return replace(self, adapters=None, routing_log=None)

    def site(self, *stack: Sequence[Part], kind: SiteKind = "layer") -> AdapterSite | None:
        """Returns the place where adapters update a weight, or None if none can.

        The layer must then apply it, to all of a step's rows. An adapter for a weight without a site is refused.
        """
        if self.adapters is None or (kind == "layer" and self.layer is None):
            return None
        return self.adapters.add([list(map(self._named, parts)) for parts in stack], kind)

    def has(self, module: str) -> bool:
        return self.source.has(self.prefix + module)

    def skip(self, *parts: Part) -> None:
        """Declares that these matrices are left to other ranks."""
        for part in parts:
            self.source.ignore(f"{self.locate(part).module}.")

    def ignore(self, *names: str) -> None:
        """Declares that the tensors whose names start so are not needed."""
        for name in names:
            self.source.ignore(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a small tensor, such as a norm's weight or a bias, in float32."""
        stored = self.source.tensor(self.prefix + name, shape)
        elements = math.prod(shape)
        self._report(torch.float32.itemsize * elements, essential_bytes=stored.dtype.itemsize * elements)
        if self.surveying:
            return torch.zeros(()).expand(shape)
        return stored.read().to(self.ops.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int, tokens: slice = ALL) -> Tensor:
        """Returns an embedding table in its stored type. On a CPU only the rows that are used take memory."""
        stored = self._stored_table(self.prefix + name, shape)
        placeholder = torch.zeros(()).expand(shape)[tokens]
        nbytes = stored.dtype.itemsize * placeholder.numel()
        self.with_read_share(0)._report(nbytes, format=WeightFormat.floats(stored.dtype))
        if self.surveying:
            return placeholder
        table = stored.read()[tokens]
        table = table.to(self.ops.device).contiguous() if self.ops.platform.is_gpu else file_backed_copy(table)
        self._register(table, file_backed=not table.untyped_storage().resizable())
        return table

    def pack(self, *stack: Sequence[Part], gated: bool = False) -> Any:
        """Returns one of the backend's weights, or None in a survey."""
        return self.pack_together([stack], [gated], len(stack))[0]

    def pack_together(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> list[Any]:
        """Returns a weight for each stack of `count` matrices. In the store, their nth matrices lie side by side.

        When estimating, a stack may hold just its first matrix.
        """
        entry, choices = self._plan_entry(stacks, gated, count)
        if self.adapters and self.layer is not None:
            self.adapters.note_packed([self._named(part) for stack in stacks for part in stack[0]])
        if self.surveying:
            self._survey(entry, stacks, choices)
            return [None] * len(stacks)
        if self.store and self.ops.packer:
            weights = self.store.weights(entry, self._read_records(entry, stacks, choices))
            if weights:
                self._register(weights, file_backed=True)
                return weights
        weights = [
            self.ops.pack(self._read_stack(stack, spec, choice), count, spec.gated)
            for stack, spec, choice in zip(stacks, entry.specs, choices, strict=True)
        ]
        self._register(weights, file_backed=False)
        return weights

    def leave_on_disk(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> Records:
        """Is like `pack_together`, but the matrices are only packed into the store, and not loaded."""
        assert self.store
        entry, choices = self._plan_entry(stacks, gated, count)
        return self.store.records(entry, self._read_records(entry, stacks, choices))

    def spec_of(self, stack: Stack, gated: bool = False) -> MatrixSpec:
        return self._spec(stack, self.choose_format(stack), gated)

    def choose_format(self, stack: Stack) -> FormatChoice:
        parts = [self.locate(part) for matrix in stack for part in matrix]
        stored = {self.source.matrix(part.module, part.shape).format for part in parts}
        input_step = math.gcd(*(part.input_step for part in parts))
        output_step = math.gcd(*(part.size[0] for part in stack[0]))
        return self.policy.choose_format(self.role, stored, parts[0].size[1], input_step, output_step)

    def _stored_table(self, name: str, shape: Shape) -> StoredTensor:
        """A calibrated checkpoint stores a tied table as its head, which --dtype float32 widens to floats."""
        module = name.removesuffix(".weight")
        if self.source.has(module) and (matrix := self.source.matrix(module, shape)).format.hadamard:
            return DerivedTensor(torch.float32, shape, lambda: matrix.read(slice(0, shape[0])).float())
        return self.source.tensor(name, shape)

    def _spec(self, stack: Stack, choice: FormatChoice, gated: bool) -> MatrixSpec:
        outputs = sum(part.size[0] for part in stack[0])
        inputs = self.locate(stack[0][0]).size[1]
        return MatrixSpec(choice.format, outputs, inputs, gated)

    def _plan_entry(
        self, stacks: Sequence[Stack], gated: Sequence[bool], count: int
    ) -> tuple[StoreEntry, list[FormatChoice]]:
        # One stored matrix may be loaded in several slices, roles or orientations, and each needs its own name.
        first = stacks[0][0][0]
        orientation = "T" if first.transposed else ""
        name = f"{self.prefix}{first.module} {self.role.name.lower()} {first.outputs.start or 0}{orientation}"
        choices = [self.choose_format(stack) for stack in stacks]
        return StoreEntry(name, tuple(map(self._spec, stacks, choices, gated)), count), choices

    def _survey(self, entry: StoreEntry, stacks: Sequence[Stack], choices: Sequence[FormatChoice]) -> None:
        """The first record stands for all."""
        record_bytes = sum(spec.nbytes for spec in entry.specs)
        stored_bytes = 0.0
        quantized_names = set()
        for part in (self.locate(part) for stack in stacks for part in stack[0]):
            matrix = self.source.matrix(part.module, part.shape)
            name, bits = matrix.on_disk(flattened(part.shape))
            stored_bytes += math.prod(part.size) * bits / 8
            if matrix.format.quantized or matrix.widened_from:
                quantized_names.add(name)

        nbytes = entry.records * record_bytes
        format = choices[0].format
        if quantized_names and record_bytes > _WIDENING_THRESHOLD * stored_bytes:
            self._report(nbytes, entry.records * round(stored_bytes), entry, tuple(quantized_names), format)
        else:
            self._report(nbytes, entry=entry, format=format)

    def _report(
        self,
        nbytes: int,
        essential_bytes: int | None = None,
        entry: StoreEntry | None = None,
        widened_from: tuple[str, ...] = (),
        format: WeightFormat | None = None,
    ) -> None:
        weight = WeightInfo(
            nbytes=nbytes,
            essential_bytes=0 if self.duplicate else essential_bytes or nbytes,
            read_bytes=nbytes * self.read_share,
            placement=self.placement,
            entry=entry,
            widened_from=widened_from,
            role=self.role,
            layer=self._expert_layer,
            format_name=format_name(format) if format else None,
        )
        self.report(weight)

    def _register(self, weight: object, file_backed: bool) -> None:
        if self.registry:
            self.registry.add(weight, file_backed)

    def locate(self, part: Part) -> Part:
        return self.source.locate(self._named(part))

    def _named(self, part: Part) -> Part:
        # `dataclasses.replace` would be slow here, since this runs several times for every expert.
        return Part(self.prefix + part.module, part.shape, part.outputs, part.inputs, part.index, part.transposed)

    def _read_records(
        self, entry: StoreEntry, stacks: Sequence[Stack], choices: Sequence[FormatChoice]
    ) -> Iterator[Sequence[Matrix]]:
        return zip(*map(self._read_stack, stacks, entry.specs, choices), strict=True)

    def _read_stack(self, stack: Stack, spec: MatrixSpec, choice: FormatChoice) -> Iterator[Matrix]:
        reads = (partial(self._read_part, part, spec, choice.quantizes) for matrix in stack for part in matrix)
        parts = staged(reads, self.ops.device)
        for matrix in stack:
            self._report(spec.nbytes)
            yield Matrix.join([next(parts) for _ in matrix])

    def _read_part(self, part: Part, spec: MatrixSpec, quantizes: bool) -> Matrix:
        part = self.locate(part)
        format = spec.format
        stored = self.source.matrix(part.module, part.shape).read(part.rows)
        if format.quantized and not quantizes:
            return stored.widen(format).cut(ALL, part.inputs)

        weights = stored.float() if stored.format.quantized else stored.values
        weights = weights[:, part.inputs]
        if part.transposed:
            weights = weights.T
        if not quantizes:
            return Matrix(format, weights.to(format.dtype))
        may_have_super_weights = not spec.gated and self.role is not Role.ESTIMATE
        return round_plainly(self.ops, weights, format, may_have_super_weights)
