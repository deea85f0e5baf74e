"""The floor's linear layers and experts, on cuBLAS (hipBLAS on AMD's cards) and torch's grouped product."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.gpu.arrangement import Arranged
from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.floor.ragged import cut_into_blocks
from moonlet.kernels.gpu.floor.unpacking import Selection, Unpacker
from moonlet.kernels.interface import ACTIVATIONS, Activation, ClampedSwiglu, SwigluVariant
from moonlet.kernels.situ import Situ

TILE_ELEMENTS = 2**26  # that are unpacked or gathered at a time
_LARGEST_BLOCK = 256  # rows that meet one unpacked expert
_MOST_GROUPS = 1023  # that torch's grouped product takes


class Products:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.unpacker = Unpacker(device)
        self._dtype = dtype
        self._gives_float32 = _gives_float32(device, dtype)
        self.has_grouped_product = _has_grouped_product(device, dtype)

    def batched(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns a b^T for each of a batch. A float32 result is not rounded to 16 bits, where torch can avoid that."""
        if dtype == torch.float32 and a.dtype != dtype and self._gives_float32:
            return torch.bmm(a, b.transpose(1, 2), out_dtype=dtype)
        return torch.bmm(a, b.transpose(1, 2)).to(dtype)

    def linear(
        self,
        x: Tensor,
        weight: Arranged,
        bias: Tensor | None,
        activation: Activation | None,
        first: int,
        addend: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`x` and the result are `[tokens, heads, width]`."""
        y = self._multiply(x.transpose(0, 1), weight, slice(first, first + x.shape[1]), dtype).transpose(0, 1)
        if addend is not None:
            y.add_(addend[:, None])
        if weight.gated:
            gate, up = y.chunk(2, dim=-1)
            y = ACTIVATIONS[activation or "silu"](gate) * up
        if bias is not None:
            y.add_(bias)
        return ACTIVATIONS[activation](y) if activation and not weight.gated else y

    def experts(
        self,
        x: Tensor,
        gate_up: Arranged,
        down: Arranged,
        experts: Tensor,
        swiglu: SwigluVariant | None,
        addend: Tensor | None,
        neurons: Tensor | None,
    ) -> Tensor:
        """Returns `[tokens, top_k, hidden]`, the output of each chosen expert. Those outside the stacks give zeros."""
        count = len(down.values)
        experts = experts.where((experts >= 0) & (experts < count), count)
        sorted_experts, choices = experts.flatten().long().sort(stable=True)
        starts = torch.searchsorted(sorted_experts, torch.arange(count + 1, device=x.device))
        # The last row of each takes whatever is only padding.
        results = x.new_zeros((len(choices) + 1, down.outputs))
        kept_neurons = None if neurons is None else x.new_zeros((len(choices) + 1, gate_up.outputs))

        def run(own: Tensor, choices: Tensor, live: Tensor, multiply: Callable[[Tensor, Arranged], Tensor]) -> None:
            """Takes some choices through their `own` experts."""
            products = multiply(x[choices // experts.shape[1]], gate_up)
            if addend is not None:
                products.add_(addend.flatten(0, 1)[choices])
            inner = _neurons(products, own, swiglu)
            y = multiply(inner, down)
            if isinstance(swiglu, ClampedSwiglu):
                y.add_(swiglu.down_bias[own])
            places = choices.where(live, len(results) - 1).flatten()
            results.index_copy_(0, places, y.flatten(0, -2))
            if kept_neurons is not None:
                kept_neurons.index_copy_(0, places, inner.flatten(0, -2))

        if self._suits_grouped_product(gate_up) and self._suits_grouped_product(down):
            padded = F.pad(sorted_experts, (0, 1), value=count)  # torch wants a row beyond the last group.
            multiply = partial(_grouped, stops=starts[1:].int())
            run(padded.clamp(max=count - 1), F.pad(choices, (0, 1)), padded < count, multiply)
        else:
            # Each expert's choices fill whole blocks, so one batched product serves many experts.
            size = min(power_of_two(blocks(len(choices), count)), _LARGEST_BLOCK)
            cut = cut_into_blocks(starts, len(choices), size)
            at_once = max(1, TILE_ELEMENTS // (gate_up.inputs * max(2 * gate_up.outputs, size)))
            for own, rows, live in zip(*(each.split(at_once) for each in cut), strict=True):
                run(own[:, None], choices[rows], live, partial(self._multiply, matrices=own, dtype=x.dtype))
        if neurons is not None and kept_neurons is not None:
            neurons.copy_(kept_neurons[:-1].view(neurons.shape))
        return results[:-1].unflatten(0, experts.shape)

    def _multiply(self, x: Tensor, weight: Arranged, matrices: Selection, dtype: torch.dtype) -> Tensor:
        """Returns `[matrices, tokens, rows]` for `[matrices, tokens, inputs]`, before any gate."""
        x = x.to(torch.float32 if weight.values.dtype == torch.float32 else self._dtype)
        num_rows = weight.values.shape[1]
        is_view = weight.values.dtype == x.dtype and isinstance(matrices, slice)
        at_once = num_rows if is_view else max(1, TILE_ELEMENTS // (len(x) * weight.inputs))
        pieces = [
            self.batched(x, self.unpacker.tile(weight, matrices, slice(start, start + at_once), x.dtype), dtype)
            for start in range(0, num_rows, at_once)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)

    def _suits_grouped_product(self, weight: Arranged) -> bool:
        is_aligned = weight.inputs % 8 == 0 and weight.outputs % 8 == 0
        is_plain = weight.values.dtype == self._dtype and len(weight.values) <= _MOST_GROUPS
        return self.has_grouped_product and is_plain and is_aligned


def _grouped(x: Tensor, weight: Arranged, stops: Tensor) -> Tensor:
    return F.grouped_mm(x, weight.values.transpose(1, 2), offs=stops)


def _neurons(gate_up: Tensor, experts: Tensor, swiglu: SwigluVariant | None) -> Tensor:
    if swiglu is None:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up
    if isinstance(swiglu, Situ):
        return swiglu.neurons(gate_up)
    gate, up = gate_up.add_(swiglu.gate_up_bias[experts]).chunk(2, dim=-1)
    gate = gate.clamp(max=swiglu.limit)
    return (up.clamp(-swiglu.limit, swiglu.limit) + 1) * gate * (swiglu.alpha * gate).sigmoid()


def _gives_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Only some builds of torch write a 16-bit product as float32, and nothing but a try tells which."""
    square = torch.zeros((1, 8, 8), dtype=dtype, device=device)
    try:
        torch.bmm(square, square, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


def _has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    """With other types and on other cards, torch's grouped product reads the groups' sizes on the host."""
    if device.type != "cuda":
        return device.type == "cpu"
    is_hopper_or_b200 = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_hopper_or_b200 and dtype == torch.bfloat16
