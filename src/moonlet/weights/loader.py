"""Hands a network its weights by name: sliced, quantized and packed one matrix at a time.

A network is built twice. The first time its loader only surveys: it checks every name and shape
against the headers and adds up the memory, so that a fault shows before the long wait.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.gpu.staging import staged
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.mapping import sparsely_read
from moonlet.weights.part import ALL as ALL
from moonlet.weights.part import Part as Part
from moonlet.weights.part import flattened
from moonlet.weights.policy import Placement, Policy, Role
from moonlet.weights.rank import Rank
from moonlet.weights.records import Records
from moonlet.weights.source import Source
from moonlet.weights.store import Entry, WeightStore
from moonlet.weights.super_weights import spared
from moonlet.weights.tiers import Tiers

_AS_STORED = 1.12  # a format that takes at most this many times the stored bytes does not count as widened

Stack = Sequence[Sequence[Part]]  # matrices of one shape, each the outputs of its parts joined


class Piece(NamedTuple):
    """The bytes of one weight."""

    held: int
    proper: int  # without what widening or a second copy adds
    read: float  # for a decoded token, on average
    placement: Placement
    entry: Entry | None = None  # if it is packed
    widened_from: tuple[str, ...] = ()  # the stored types that it does not keep
    role: Role = Role.LINEAR
    layer: int | None = None  # of routed experts, which may be moved


@dataclass(frozen=True)
class Loader:
    source: Source
    policy: Policy
    backends: Mapping[str, Ops]  # by `Placement.backend`
    rank: Rank = field(default_factory=Rank)
    store: WeightStore | None = None
    tiers: Tiers = field(default_factory=Tiers)
    surveying: bool = False
    estimating: bool = False  # a survey that takes all of a layer's experts to be like the first
    report: Callable[[Piece], object] = lambda piece: None
    role: Role = Role.LINEAR
    use: float = 1.0  # the share of these weights that a decoded token reads
    again: bool = False  # these weights are a second copy
    prefix: str = ""
    layer: int | None = None  # counted from the rank's first

    @property
    def placement(self) -> Placement:
        return self.policy.placement(self._routed_layer)

    @property
    def ops(self) -> Ops:
        return self.backends[self.placement.backend]

    @property
    def _routed_layer(self) -> int | None:
        return self.layer if self.role is Role.EXPERT else None

    def at(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_layer(self, number: int | None) -> "Loader":
        return replace(self, layer=number)

    def playing(self, role: Role) -> "Loader":
        return replace(self, role=role, source=self.source.unquantized() if role.stored_as_floats else self.source)

    def used(self, share: float) -> "Loader":
        return replace(self, use=self.use * share)

    def copied(self) -> "Loader":
        return replace(self, again=True)

    def alone(self) -> "Loader":
        """For a part that is not split, and that decoding text does not read."""
        return replace(self, rank=Rank(), use=0)

    def has(self, module: str) -> bool:
        return self.source.has(self.prefix + module)

    def skip(self, *parts: Part) -> None:
        """Leave these matrices to other ranks."""
        for part in parts:
            self.source.ignore(f"{self._located(part).module}.")

    def ignore(self, *names: str) -> None:
        for name in names:
            self.source.ignore(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, in float32."""
        stored = self.source.tensor(self.prefix + name, shape)
        self._report(4 * math.prod(shape), stored.dtype.itemsize * math.prod(shape))
        if self.surveying:
            return torch.zeros(()).expand(shape)
        return stored.read().to(self.ops.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int, tokens: slice = ALL) -> Tensor:
        """An embedding table as it is stored. On a CPU only the tokens in use take memory."""
        stored, table = self.source.tensor(self.prefix + name, shape), torch.zeros(()).expand(shape)[tokens]
        self.used(0)._report(stored.dtype.itemsize * table.numel())
        if self.surveying:
            return table
        table = stored.read()[tokens]
        return sparsely_read(table) if self.ops.device.type == "cpu" else table.to(self.ops.device)

    def pack(self, *stack: Sequence[Part], gated: bool = False) -> Any:
        """A weight for the backend."""
        return self.pack_together([stack], [gated], len(stack))[0]

    def pack_together(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> list[Any]:
        """A weight for each stack. In the store, their nth matrices lie side by side.

        An estimate may give just the first of the `count` matrices.
        """
        entry = self._entry(stacks, gated, count)
        if self.surveying:
            self._survey(entry, stacks)
            return [None] * len(stacks)
        if self.store and self.ops.packer and (weights := self.store.weights(entry, self._records(entry, stacks))):
            return weights
        pairs = zip(stacks, entry.specs, strict=True)
        return [self.ops.pack(self._matrices(stack, spec), count, spec.gated) for stack, spec in pairs]

    def leave_on_disk(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> Records:
        """The same matrices, packed into the store and not loaded."""
        assert self.store
        entry = self._entry(stacks, gated, count)
        return self.store.records(entry, self._records(entry, stacks))

    def spec_of(self, stack: Stack, gated: bool = False) -> MatrixSpec:
        parts = [self._located(part) for parts in stack for part in parts]
        stored = {self.source.matrix(part.module, part.shape).format for part in parts}
        outputs, inputs = [part.size[0] for part in stack[0]], parts[0].size[1]
        border = math.gcd(*(part.border for part in parts))
        format = self.policy.format(self.role, stored, inputs, border, math.gcd(*outputs))
        return MatrixSpec(format, sum(outputs), inputs, gated)

    def _entry(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> Entry:
        first = stacks[0][0][0]
        place = f"{first.outputs.start or 0}{'T' * first.transposed}"
        name = f"{self.prefix}{first.module} {self.role.name.lower()} {place}"
        return Entry(name, tuple(map(self.spec_of, stacks, gated)), count)

    def _records(self, entry: Entry, stacks: Sequence[Stack]) -> Iterator[Sequence[Matrix]]:
        return zip(*map(self._matrices, stacks, entry.specs), strict=True)

    def _matrices(self, stack: Stack, spec: MatrixSpec) -> Iterator[Matrix]:
        reads = (partial(self._convert, part, spec) for parts in stack for part in parts)
        pieces = staged(reads, self.ops.device)
        for parts in stack:
            self._report(spec.nbytes)
            yield Matrix.join([next(pieces) for _ in parts])

    def _survey(self, entry: Entry, stacks: Sequence[Stack]) -> None:
        """The first record stands for all."""
        held, stored, names = sum(spec.nbytes for spec in entry.specs), 0.0, set()
        for part in (self._located(part) for stack in stacks for part in stack[0]):
            matrix = self.source.matrix(part.module, part.shape)
            name, bits = matrix.on_disk(flattened(part.shape))
            stored += math.prod(part.size) * bits / 8
            names |= {name} if matrix.format.quantized or matrix.widened_from else set()
        widened = bool(names) and held > _AS_STORED * stored
        proper = entry.records * (round(stored) if widened else held)
        self._report(entry.records * held, proper, entry, tuple(names) if widened else ())

    def _located(self, part: Part) -> Part:
        named = Part(self.prefix + part.module, part.shape, part.outputs, part.inputs, part.index, part.transposed)
        return self.source.locate(named)

    def _report(
        self, held: int, proper: int | None = None, entry: Entry | None = None, widened_from: tuple[str, ...] = ()
    ) -> None:
        proper, read = 0 if self.again else proper or held, held * self.use
        self.report(Piece(held, proper, read, self.placement, entry, widened_from, self.role, self._routed_layer))

    def _convert(self, part: Part, spec: MatrixSpec) -> Matrix:
        part, format = self._located(part), spec.format
        matrix = self.source.matrix(part.module, part.shape).read(part.rows)
        if matrix.format.quantized and format.quantized:
            return matrix.widen(format).cut(ALL, part.inputs)
        weights = (matrix.float() if matrix.format.quantized else matrix.values)[:, part.inputs]
        weights = weights.T if part.transposed else weights
        if not format.quantized:
            return Matrix(format, weights.to(format.dtype))
        rounded = self.ops.quantize(weights, format)
        may_follow_neurons = not spec.gated and self.role is not Role.ESTIMATE
        return spared(rounded, weights) if format.hadamard and format.bits == 4 and may_follow_neurons else rounded
