"""The native CPU backend. Each method lays out the arguments of one struct in `native/`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.cpu.library import VARIANTS, CpuTuning, Field, Library
from moonlet.kernels.cpu.memory import Activations, Arena, BlockPool, untouched
from moonlet.kernels.cpu.pages import Pages, suits_integers
from moonlet.kernels.cpu.panels import TYPES, PanelPacker, Panels
from moonlet.kernels.cpu.recording import Recording
from moonlet.kernels.feedback import RoundingGroup
from moonlet.kernels.formats import GROUP_SIZE, PEAK_LEVELS, ROW, WeightFormat
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import (
    EXACT,
    PAGE_SIZE,
    RUN_LENGTH,
    Activation,
    Backend,
    ClampedSwiglu,
    GateActivation,
    Heads,
    Paging,
    Precision,
    Routing,
    SwigluVariant,
)
from moonlet.kernels.low_rank import LowRankTable
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.recurrent import MAX_TAPS, Decay, DeltaInputs
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import borrowed

_ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh")  # `Activation` in activations.h


class Native(Backend[Panels, Pages]):
    packer: PanelPacker

    def __init__(self, library: Library, precision: Precision, threads: int) -> None:
        super().__init__(precision)
        self.name = library.instruction_set
        self._library = library
        self.threads = threads
        self.packer = PanelPacker(self._call, library, precision == EXACT)
        self._arena = Arena()
        self._activations = Activations()
        # All recordings share their intermediate tensors, since they never run at the same time. So every layer works
        # in the same few blocks, which stay in the processor's cache. None is ever freed, as programs point at them.
        self._scratch = BlockPool()
        self._recording: Recording | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        memory = self._scratch if self._recording else self._activations
        return memory.empty(shape, dtype or self.dtype)

    def quantize(self, weights: Tensor, format: WeightFormat) -> Matrix:
        outputs, inputs = weights.shape
        assert inputs % GROUP_SIZE == 0 and format.super_size in (None, ROW)
        values = self.empty((outputs, inputs // 2 if format.bits == 4 else inputs), torch.uint8)
        tensors = format.tensors(outputs, inputs)
        scales = {name: self.empty(*tensors[name]) for name in ("scales", "super_scales") if name in tensors}
        assert [each.dtype for each in scales.values()] in ([torch.bfloat16], [torch.int8, torch.bfloat16])
        levels = torch.tensor(PEAK_LEVELS[format.bits], dtype=torch.float32)
        source = weights.contiguous(), TYPES[weights.dtype], outputs, inputs
        method = format.bits, format.hadamard, levels, len(levels)
        self._call("quantize", *source, *method, values, scales["scales"], scales.get("super_scales"))
        if format.bits == 4:
            return Matrix(format, values, **scales)
        return Matrix.from_codes(format, values.view(torch.int8), **scales)

    def round_group(self, group: RoundingGroup, bits: int, peak_levels: Tensor) -> tuple[Tensor, Tensor]:
        levels = torch.empty_like(group.targets)
        scales = torch.empty_like(group.super_scales)
        candidates = _floats(peak_levels), len(peak_levels)
        self._call("round_group", *map(_floats, group), len(scales), bits, *candidates, levels, scales)
        return levels, scales

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Panels:
        for index, matrix in zip(range(count), matrices, strict=True):
            if index == 0:
                data = self._arena.take((count, self.packer.nbytes(matrix.spec(gated))))
            self.packer.write(matrix, gated, data[index])
        return self.packer.weight(matrix.spec(gated), data)

    def linear(
        self,
        x: Tensor,
        weight: Panels,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
        first: int = 0,
        addend: Tensor | None = None,
    ) -> Tensor:
        shape = (*x.shape[:-1], weight.outputs)
        if out is None:
            out = self.empty(shape)
        rows = _rows(x)
        assert first + rows[2] <= weight.count and rows[3] == weight.inputs and out.shape == shape
        finish = weight.gated, bias, _ACTIVATIONS.index(activation), accumulate, float(scale)
        self._call("linear", *rows, *_rows(out), *weight.fields, first, *finish, *_rows(addend))
        return out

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
        looks_up = x.dtype == torch.int32
        rows = _rows(None if looks_up else x)
        assert (looks_up or rows[3] == table.inputs) and out.shape[-1] == table.outputs
        assert slots.dtype == torch.int32 and len(slots) == len(x) == len(out)
        heads = max(1, rows[2]) if chosen is None else _indices(chosen).shape[1]
        stack = table.descriptors, table.descriptors.shape[1], table.count, table.inputs, TYPES[table.dtype]
        choices = slots, slots.stride(0), heads, first, chosen, weights
        token_ids = _indices(x) if looks_up else None
        self._call("low_rank", *rows, *_rows(out), token_ids, *stack, *choices, accumulate, float(scale))

    def refine(self, x: Tensor, weight: Panels, out: Tensor, runs: int, scale: float = 1.0) -> None:
        assert x.shape[1] == weight.inputs and out.shape == (len(x), weight.outputs) and not weight.gated
        self._call("refine", *_rows(x), *_rows(out), *weight.fields, runs, RUN_LENGTH, float(scale))

    def pack_filter(self, weight: Tensor) -> tuple[Panels, torch.Size]:
        """A matrix for each tap, narrowed as other float32 weights are."""
        taps = (weight if self.precision == EXACT else weight.bfloat16()).flatten(2).unbind(2)
        return self.pack(map(Matrix.of, taps), len(taps)), weight.shape[2:]

    def convolve(
        self, x: Tensor, filter: Any, bias: Tensor, activation: Activation | None, stride: int, dilation: int
    ) -> Tensor:
        weight, sizes = filter
        rows = x.flatten(0, -2).contiguous()
        assert x.shape[-1] == weight.inputs and bias.shape == (weight.outputs,)
        sources = torch.arange(len(rows), dtype=torch.int32).view(x.shape[:-1])
        for axis, size in enumerate(sizes, 1):
            sources = sources.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        out = self.empty((*sources.shape[: x.ndim - 1], weight.outputs))
        rest = sources.contiguous(), weight.count, bias, _ACTIVATIONS.index(activation)
        self._call("convolve", *_rows(rows), *_rows(out.flatten(0, -2)), *weight.fields, *rest)
        return out

    def snake(self, x: Tensor, frequencies: Tensor, heights: Tensor) -> Tensor:
        assert frequencies.shape == heights.shape == x.shape[1:]
        out = self.empty(x.shape)
        self._call("snake", *_rows(x), *_rows(out), frequencies, heights)
        return out

    def embed(self, table: Tensor | Panels, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        if isinstance(table, Panels):
            assert out.shape == (len(tokens), table.inputs) and not table.row_scaled
            return self._call(
                "embed_packed", *_rows(out), _indices(tokens), *table.fields, first, table.outputs, float(scale)
            )
        assert table.stride(1) == 1 and out.shape == (len(tokens), table.shape[1])
        source = table, TYPES[table.dtype], first, len(table), table.stride(0)
        return self._call("embed", *_rows(out), _indices(tokens), *source, float(scale))

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = len(logits), routing.top_k
        chosen = self.empty(shape, torch.int32)
        weights = self.empty(shape)
        rule = routing.top_k, routing.sigmoid, routing.groups, routing.top_groups, routing.normalize
        self._call("route", *_rows(logits), chosen, weights, bias, *rule, float(routing.scale))
        return chosen, weights

    def experts(
        self,
        x: Tensor,
        gate_up: Panels,
        down: Panels,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: SwigluVariant | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        assert x.shape[1] == gate_up.inputs and gate_up.outputs == down.inputs and out.shape == (len(x), down.outputs)
        choices = _indices(chosen), weights, first, down.count, chosen.shape[1], down.places
        extras = *_swiglu(swiglu, down), *_situ(swiglu), addend, neurons
        self._call("experts", *_rows(x), *_rows(out), *gate_up.fields, *down.fields, *choices, *extras)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        assert weight.shape == x.shape[-1:]
        if out is None:
            out = self.empty(x.shape)
        self._call("norm", *_rows(x), *_rows(out), weight, bias, float(eps))
        return out

    def add_norm(self, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.ndim == 2 and branch.shape == x.shape and weight.shape == x.shape[1:]
        out = self.empty(x.shape)
        self._call("add_norm", *_rows(x), *_rows(branch), *_rows(out), weight, float(eps))
        return out

    def blend_norm(self, parts: Tensor, branch: Tensor | None, query: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty((len(parts), parts.shape[2]))
        assert query.shape == weight.shape == out.shape[1:] and (branch is None or branch.shape == out.shape)
        self._call("blend_norm", *_rows(parts), *_rows(branch), *_rows(out), _floats(query), weight, float(eps))
        return out

    def situ(self, gate_up: Tensor, situ: Situ) -> Tensor:
        out = self.empty((len(gate_up), gate_up.shape[1] // 2))
        self._call("situ", *_rows(gate_up), *_rows(out), *_situ(situ))
        return out

    def cos_sin(self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
        out = self.empty((len(positions), 2 * len(frequencies)))
        self._call("cos_sin", *_rows(positions), *_rows(out), frequencies, _indices(axes), float(amplitude))
        return out

    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        assert cos_sin.shape == (len(x), x.shape[-1])
        self._call("rope", *_rows(x), *_rows(x if out is None else out), *_rows(cos_sin), adjacent)

    def new_cache(self, shape: PagedSpec, pages: int) -> Pages:
        return Pages.allocate(shape, pages, self._cache_type(shape, self.cache_dtype), untouched)

    def store(
        self, cache: Pages, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        assert heads.k.shape == (len(slots), cache.shape.heads, cache.shape.key_width)
        rows = (field for x in (heads.q, heads.k, heads.v, cos_sin) for field in _rows(x))
        norms = heads.q_gain, heads.k_gain, 0 if heads.k_gain is None else len(heads.k_gain), float(heads.eps)
        first_rotated = 0 if cos_sin is None or heads.rotates_start else cache.shape.key_width - cos_sin.shape[1]
        self._call("store", *cache.fields, *rows, _indices(slots), *norms, adjacent, first_rotated)

    def cached_keys(self, cache: Pages, pages: Tensor, length: int) -> Tensor:
        return cache.read_keys(pages[: -(-length // PAGE_SIZE)])[:length].contiguous()

    def paged_attention(
        self,
        q: Tensor,
        cache: Pages,
        paging: Paging,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert sinks is None or (sinks.shape == q.shape[1:2] and sinks.dtype == torch.float32)
        ends = paging.lengths if paging.ends is None else paging.ends
        window_and_sinks = _indices(paging.lengths), window or 0, sinks
        return self._attend(q, cache, paging.query_starts, paging.page_table, None, ends, scale, window_and_sinks)

    def store_index_keys(
        self, cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
    ) -> None:
        assert raw_keys.shape[1:] == gain.shape == cache.keys.shape[2:] and cos_sin.shape[1] == cache.cos_sin.shape[2]
        rows = *_rows(raw_keys), *_rows(cos_sin)
        self._call("store_index_keys", *_index_cache(cache), *rows, _indices(slots), _floats(gain), float(eps))

    def select_groups(self, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
        assert q.shape[2] == cache.keys.shape[2] and len(paging.lengths) == len(q)
        selection = Selection(self.empty((len(q), count + 1), torch.int32), self.empty((len(q),), torch.int32))
        layout = map(_indices, (paging.query_starts, paging.page_table, paging.lengths))
        sizes = *paging.page_table.shape, count
        self._call("select_groups", *_rows(q), *_index_cache(cache), *layout, *sizes, *selection)
        return selection

    def sparse_attention(self, q: Tensor, cache: Pages, selection: Selection, group_size: int, scale: float) -> Tensor:
        assert q.shape[2] == cache.shape.key_width and not cache.shape.latent and group_size % 2 == 0
        out = self.empty((*q.shape[:2], cache.shape.value_width))
        layout = _indices(selection.groups), _indices(selection.lengths), selection.groups.shape[1], group_size
        self._call("sparse_attention", *_rows(q), *_rows(out), *cache.fields, *layout, float(scale))
        return out

    def stream_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        assert gain.shape == x.shape[1:]
        out = self.empty(x.shape)
        self._call("stream_norm", *_rows(x), *_rows(out), _floats(gain), float(eps))
        return out

    def mix_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        assert logits.shape == x.shape
        out = self.empty((len(x), x.shape[2]))
        self._call("mix_streams", *_rows(x), *_rows(logits), *_rows(out))
        return out

    def add_to_streams(self, streams: Tensor, branch: Tensor, logits: Tensor) -> None:
        assert logits.shape == streams.shape[:2] and branch.shape == streams.shape[::2]
        self._call("add_to_streams", *_rows(streams), *_rows(branch), *_rows(logits))

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        assert keys.shape == queries.shape and value.shape == queries.shape[::2]
        out = self.empty(queries.shape)
        self._call("gate_by_match", *_rows(queries), *_rows(keys), *_rows(value), *_rows(out))
        return out

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        """The paged kernel, on a cache that lasts for this call."""
        count = -(-len(k) // PAGE_SIZE)
        shape = PagedSpec(k.shape[1], k.shape[2], v.shape[2])
        cache = Pages.allocate(shape, count, self._cache_type(shape, torch.float32), self.empty)
        in_order = torch.arange(len(k), dtype=torch.int32)
        self.store(cache, Heads(k, v), in_order)
        query_starts = torch.tensor([0, len(q)], dtype=torch.int32)
        return self._attend(q, cache, query_starts, in_order[None, :count], _indices(begins), ends, scale)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        taps, channels = weight.shape
        assert taps <= MAX_TAPS and x.shape[1] == channels and history.shape[1:] == (taps - 1, channels)
        out = self.empty(x.shape)
        self._call("causal_conv", *_rows(x), *_rows(out), _floats(weight), taps, _floats(history), *_sequences(batch))
        return out

    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        _, heads, value_width = inputs.v.shape
        assert states.shape[1:] == (heads, inputs.k.shape[2], value_width)
        assert decay.dt_bias.shape == inputs.a.shape[1:]
        out = self.empty(inputs.v.shape)
        rows = (field for x in (*inputs, out) for field in _rows(x))
        rates = _floats(decay.a_log), _floats(decay.dt_bias), float(decay.lower_bound or 0)
        self._call("delta_rule", *rows, *rates, _floats(states), *_sequences(batch))
        return out

    def gate(
        self, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        assert gates.shape == x.shape and (gain is None or gain.shape == x.shape[2:])
        out = self.empty(x.shape)
        self._call("gate", *_rows(x), *_rows(gates), *_rows(out), gain, float(eps), activation == "sigmoid")
        return out

    def packed_attention(self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
        assert q.shape == k.shape == v.shape
        out = self.empty(q.shape)
        rows = (field for x in (q, k, v, out) for field in _rows(x))
        self._call("attend_packed", *rows, _indices(starts), len(starts) - 1, float(scale))
        return out

    def sample(self, scores: Tensor, settings: Tensor) -> Tensor:
        assert settings.dtype == torch.float64 and settings.shape == (len(scores), 5) and settings.is_contiguous()
        tokens = self.empty((len(scores),), torch.int64)
        self._call("sample", *_rows(scores), settings, tokens)
        return tokens

    def host(self, work: Callable[[], object]) -> None:
        if self._recording:
            self._recording.steps.append(work)
        else:
            work()

    def pause(self, work: Callable[..., object], *tensors: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            self.host(partial(work, *(map(borrowed, tensors) if self._recording else tensors)))

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        recording = self._recording = Recording()
        try:
            with recording:
                step()
        finally:
            self._recording = None
        return recording.replay(partial(self._library.run, threads=self.threads))

    def tune(self, tuning: CpuTuning) -> bool:
        """For all users of this library, since no result changes. False if the processor lacks the variant."""
        adopted = torch.zeros(1, dtype=torch.int64)
        self._call("tune", tuning.near_vectors, tuning.streams, VARIANTS.index(tuning.variant), adopted)
        return bool(adopted)

    def _cache_type(self, shape: PagedSpec, floats: torch.dtype) -> torch.dtype:
        """Integers with a scale for each token and head are both faster and finer than floats of their size."""
        if not (self.packer.shortens and suits_integers(shape)):
            return floats
        return torch.int8 if floats.itemsize == 1 else torch.int16

    def _attend(
        self,
        q: Tensor,
        cache: Pages,
        starts: Tensor,
        table: Tensor,
        begins: Tensor | None,
        ends: Tensor,
        scale: float,
        window_and_sinks: tuple[Field, Field, Field] = (None, 0, None),
    ) -> Tensor:
        assert q.shape[2] == cache.shape.key_width and q.shape[1] % cache.shape.heads == 0 and len(ends) == len(q)
        out = self.empty((*q.shape[:2], cache.shape.value_width))
        layout = _indices(starts), _indices(table), begins, _indices(ends), *table.shape
        self._call("attention", *_rows(q), *_rows(out), *cache.fields, *layout, float(scale), *window_and_sinks)
        return out

    def _call(self, op: str, *fields: Field) -> None:
        instruction = self._library.encode(op, fields)
        if self._recording:
            self._recording.steps.append(instruction)
        else:
            self._library.run(instruction, self.threads)


def _rows(x: Tensor | None) -> tuple[Any, ...]:
    """`Rows` in op.h."""
    if x is None:
        return (0,) * 6
    shape = x.shape
    strides = x.stride()
    assert x.dtype == torch.float32 and (strides[-1] == 1 or shape[-1] == 1)
    if len(shape) == 2:
        return x, shape[0], 1, shape[1], strides[0], 0
    return x, *shape, *strides[:2]


def _sequences(batch: StateBatch) -> tuple[Field, ...]:
    """`StateBatch` in recurrent.h."""
    return _indices(batch.query_starts), _indices(batch.slots), _indices(batch.num_kept), len(batch.slots)


def _index_cache(cache: IndexCache) -> tuple[Field, ...]:
    """`IndexCache` in indexer.h."""
    assert cache.keys.dtype in (torch.float32, torch.float16)
    sizes = cache.keys.stride(0), cache.group_size, cache.keys.shape[2], cache.cos_sin.shape[2]
    return cache.keys, cache.cos_sin, cache.raw_keys, TYPES[cache.keys.dtype], *sizes


def _floats(x: Tensor) -> Tensor:
    assert x.dtype == torch.float32 and x.is_contiguous()
    return x


def _swiglu(swiglu: SwigluVariant | None, down: Panels) -> tuple[Field, ...]:
    """`ClampedSwiglu` in experts.h."""
    if not isinstance(swiglu, ClampedSwiglu):
        return None, None, 0.0, 0.0
    for bias, width in (swiglu.gate_up_bias, 2 * down.inputs), (swiglu.down_bias, down.outputs):
        assert bias.shape == (down.count, width) and bias.dtype == torch.float32 and bias.is_contiguous()
    return swiglu.gate_up_bias, swiglu.down_bias, float(swiglu.alpha), float(swiglu.limit)


def _situ(swiglu: SwigluVariant | None) -> tuple[float, float]:
    """`Situ` in situ.h."""
    return (float(swiglu.gate_bound), float(swiglu.up_bound)) if isinstance(swiglu, Situ) else (0.0, 0.0)


def _indices(x: Tensor) -> Tensor:
    assert x.dtype == torch.int32 and x.is_contiguous()
    return x
