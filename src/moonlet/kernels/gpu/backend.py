"""The GPU backend: Triton's kernels, each of which gives way to the floor where it is wrong, fails or is slower."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.codec import Codec
from moonlet.kernels.gpu import experts, matmul, packing, paged, recurrent, rotary, rowwise, sparse
from moonlet.kernels.gpu import streams as stream_kernels
from moonlet.kernels.gpu.attention import AttentionCall
from moonlet.kernels.gpu.blend import blend_norm
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.checks import sparse_trial, trial
from moonlet.kernels.gpu.checks.choices import KernelChoices, checked
from moonlet.kernels.gpu.codec import TritonCodec
from moonlet.kernels.gpu.delta_rule import delta_rule
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.gpu.low_rank import low_rank
from moonlet.kernels.gpu.routing import route
from moonlet.kernels.gpu.sample import sample
from moonlet.kernels.gpu.situ import apply_situ
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import (
    Activation,
    GateActivation,
    Heads,
    KernelReport,
    Paging,
    Precision,
    Routing,
    SwigluVariant,
)
from moonlet.kernels.low_rank import LowRankTable
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.reference import SlotCache
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch

log = logging.getLogger(__name__)

_NEAR_TIES = 0.01  # the share of rows in which rounding may change a choice of experts or of a token


class Triton(Floor):
    name = "triton"
    compiles = True

    def __init__(self, precision: Precision, device: torch.device, stream: Stream | None = None) -> None:
        super().__init__(precision, device)
        self.stream = stream or Stream(Card.of(device), device)
        # The floor is an object of its own, so that an op of it that is made of other ops stays on the floor.
        self.floor = Floor(precision, device, within=self)
        self.choices = KernelChoices(self, self.floor, self.stream)

    def start_checking(self, overrides: Mapping[str, str]) -> None:
        """From now on, each kind of call is checked and raced when it is first met, which a warm-up sees to."""
        self.choices.start_checking(overrides)

    def choose_alike(self, store: Any) -> None:
        self.choices.store = store

    def fall_back(self, op: str) -> None:
        """Uses the floor for one op from now on."""
        self.choices.overrides[op] = "torch"

    def report(self) -> KernelReport:
        return self.choices.report()

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> packing.Packed:
        return packing.pack(self.stream.card, self.device, matrices, count, gated)

    @checked(x=trial.any_heads, out=trial.any_heads_output, addend=trial.rows)
    def linear(
        self,
        x: Tensor,
        weight: Any,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
        first: int = 0,
        addend: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = x.new_empty((*x.shape[:-1], weight.outputs))
        x = x if weight.values.dtype == torch.float32 else self._narrow(x)
        matmul.linear(
            self.stream, _by_head(x), weight, bias, activation, scale, _by_head(out), accumulate, first, addend
        )
        return out

    @checked(
        x=trial.rows_or_ids,
        table=trial.adapters,
        slots=trial.adapter_slots,
        out=trial.any_heads_output,
        chosen=trial.chosen_experts,
        weights=trial.rows,
    )
    def low_rank(
        self,
        x: Tensor,
        table: LowRankTable,
        slots: Tensor,
        out: Tensor,
        *,
        scale: float = 1.0,
        accumulate: bool = True,
        first: int = 0,
        chosen: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        low_rank(self.stream, x, table, slots, _by_head(out), scale, accumulate, first, chosen, weights)

    @checked(tokens=trial.token_ids, table=trial.embedding_table, out=trial.output)
    def embed(self, table: Any, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        rowwise.embed(self.stream, table, tokens, scale, out, first)

    @checked(_NEAR_TIES, logits=trial.rows)
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(self.stream, logits, routing, bias)

    @checked(
        x=trial.rows,
        chosen=trial.chosen_experts,
        weights=trial.rows,
        out=trial.output,
        addend=trial.rows,
        neurons=trial.rows,
    )
    def experts(
        self,
        x: Tensor,
        gate_up: Any,
        down: Any,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: SwigluVariant | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        experts.experts(
            self.stream, self._narrow(x), gate_up, down, chosen, weights, out, first, swiglu, addend, neurons
        )

    @checked(x=trial.rows, out=trial.output)
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.empty(x.shape)
        rowwise.norm(self.stream, _by_head(x), None, weight, bias, eps, _by_head(out))
        return out

    @checked(x=trial.updated, branch=trial.updated)
    def add_norm(self, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(x.shape)
        rowwise.norm(self.stream, _by_head(x), branch, weight, None, eps, _by_head(out))
        return out

    @checked(parts=trial.updated, branch=trial.updated)
    def blend_norm(self, parts: Tensor, branch: Tensor | None, query: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty((len(parts), parts.shape[2]))
        blend_norm(self.stream, parts, branch, query, weight, eps, out)
        return out

    @checked(gate_up=trial.rows)
    def situ(self, gate_up: Tensor, situ: Situ) -> Tensor:
        out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
        apply_situ(self.stream, gate_up, situ, out)
        return out

    @checked(positions=trial.positions)
    def cos_sin(self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
        return rotary.cos_sin(self.stream, positions, frequencies, axes, amplitude)

    @checked(x=trial.updated, cos_sin=trial.rows, out=trial.output)
    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        rotary.rope(self.stream, x, cos_sin, adjacent, x if out is None else out)

    @checked(slots=trial.shuffled_slots, cache=trial.empty_cache, heads=trial.new_heads, cos_sin=trial.rows)
    def store(
        self, cache: SlotCache, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        rotary.store(self.stream, cache, heads, slots, cos_sin, adjacent)

    @checked(q=trial.rows, cache=trial.full_cache, paging=trial.ragged_paging)
    def paged_attention(
        self,
        q: Tensor,
        cache: SlotCache,
        paging: Paging,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if self.warming_up and not trial.only_decodes(paging):  # A step that only decodes has verdicts of its own.
            self.paged_attention(q, cache, replace(paging, decoding=len(paging.page_table)), scale, window, sinks)
        call = AttentionCall(self.stream, self._narrow(q), cache.keys, cache.values, scale, cache.latent)
        paged.paged_attention(call, paging, window, sinks)
        return call.out

    @checked(
        raw_keys=trial.rows, cache=sparse_trial.written_index, slots=sparse_trial.slots_in_order, cos_sin=trial.rows
    )
    def store_index_keys(
        self, cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
    ) -> None:
        sparse.store_index_keys(self.stream, cache, raw_keys, slots, cos_sin, gain, eps)

    @checked(_NEAR_TIES, q=trial.rows, cache=sparse_trial.full_index, paging=trial.ragged_paging)
    def select_groups(self, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
        if self.warming_up and not trial.only_decodes(paging):
            self.select_groups(q, cache, replace(paging, decoding=len(paging.page_table)), count)
        return sparse.select_groups(self.stream, self._narrow(q), cache, paging, count)

    @checked(q=trial.rows, cache=trial.full_cache, selection=sparse_trial.selection)
    def sparse_attention(
        self, q: Tensor, cache: SlotCache, selection: Selection, group_size: int, scale: float
    ) -> Tensor:
        return sparse.sparse_attention(self.stream, self._narrow(q), cache, selection, group_size, scale)

    @checked(x=trial.rows)
    def stream_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out = self.empty(x.shape)
        stream_kernels.stream_norm(self.stream, x, gain, eps, out)
        return out

    @checked(x=trial.rows, logits=trial.rows)
    def mix_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        out = self.empty((len(x), x.shape[2]))
        stream_kernels.mix_streams(self.stream, x, logits, out)
        return out

    @checked(streams=trial.updated, branch=trial.updated, logits=trial.rows)
    def add_to_streams(self, streams: Tensor, branch: Tensor, logits: Tensor) -> None:
        stream_kernels.add_to_streams(self.stream, streams, branch, logits)

    @checked(queries=trial.rows, keys=trial.rows, value=trial.rows)
    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        out = self.empty(queries.shape)
        stream_kernels.gate_by_match(self.stream, queries, keys, value, out)
        return out

    @checked(q=trial.any_heads, k=trial.any_heads, v=trial.any_heads, begins=trial.first_keys, ends=trial.key_ends)
    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        call = AttentionCall(self.stream, self._narrow(q), k, v, scale)
        call.over(begins, ends)
        return call.out

    @checked(_NEAR_TIES, scores=trial.peaked_scores, settings=trial.sampling_settings)
    def sample(self, scores: Tensor, settings: Tensor) -> Tensor:
        return sample(self.stream, scores, settings)

    @checked(x=trial.rows, history=trial.states, batch=trial.state_batch)
    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        out = x.new_empty(x.shape)
        recurrent.causal_conv(self.stream, x, weight, history, batch, out)
        return out

    @checked(inputs=trial.delta_inputs, states=trial.states, batch=trial.state_batch)
    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        out = self.empty(inputs.v.shape)
        delta_rule(self.stream, inputs, decay, states, batch, out)
        return out

    @checked(x=trial.rows, gates=trial.rows)
    def gate(
        self, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        out = self.empty(x.shape)
        recurrent.gate(self.stream, x, gates, activation, gain, eps, out)
        return out

    def codec(self, bits: int) -> Codec:
        codec = TritonCodec(self.stream, bits)
        if self.choices.race and (fault := codec.fault(self.dtype)):
            log.warning(f"The kernel that compresses all-reduces failed its check ({fault}); torch replaces it.")
            return Codec(bits)
        return codec

    def host(self, work: Callable[[], object]) -> None:
        self.stream.flush()
        work()

    def pause(self, work: Callable[..., object], *tensors: Tensor) -> None:
        with self.stream.fusing(on=False):
            super().pause(work, *tensors)

    @property
    def warming_up(self) -> bool:
        return self.stream.warming_up

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        with self.stream.warm_up():
            yield
        self.choices.settle()

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        def fused() -> None:
            with self.stream.fusing():
                step()

        return super().capture(fused)

    def _narrow(self, x: Tensor) -> Tensor:
        if x.dtype != self.dtype:
            self.stream.flush()
        return x.to(self.dtype)


def _by_head(rows: Tensor) -> Tensor:
    assert rows.stride(-1) == 1 or rows.shape[-1] == 1
    return rows[:, None] if rows.ndim == 2 else rows
