"""`Codec`, with one kernel for each of its steps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.codec import Codec
from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.gpu.checks.faults import cause_of
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, (x.shape[0], 16, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (x.shape[0], 32))
    return x


@triton.jit
def _places(
    slices: tl.tensor, slice: tl.tensor, group: tl.tensor, groups: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the addresses of some groups' values, and those of their scales' bits."""
    at = slices + slice * groups * (4 * C.BITS + 2)
    scales = (at + groups * 4 * C.BITS).to(tl.pointer_type(tl.int16))
    return at + group * 4 * C.BITS + tl.arange(0, 4 * C.BITS)[None, :], scales + group


@triton.jit
def _read(slices: tl.tensor, slice: tl.tensor, group: tl.tensor, groups: tl.tensor, C: tl.constexpr) -> tl.tensor:
    values, scales = _places(slices, slice, group, groups, C)
    codes = tl.load(values, group < groups, 0).to(tl.int8, bitcast=True).to(tl.int32)
    levels = codes if C.BITS == 8 else tl.interleave(codes & 15, codes >> 4 & 15) - 8
    return levels * (tl.load(scales, group < groups, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["length", "eights", "slices"])
def _recode(
    base: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    eights: tl.tensor,
    slices: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A slice has 8 `eights` groups."""
    groups = eights * 8
    across = tl.cdiv(eights * 8, C.GROUPS)
    slice = tl.program_id(0) // across
    group = tl.program_id(0) % across * C.GROUPS + tl.arange(0, C.GROUPS)[:, None]
    index = (slice * groups + group) * 32 + tl.arange(0, 32)[None, :]
    if C.STEP == "compress":
        x = _hadamard(tl.load(source + index, (group < groups) & (index < length), 0.0).to(tl.float32)) / 32
    else:
        x = _read(source, slice, group, groups, C)
    if C.STEP == "add":
        for other in range(1, slices):
            x += _read(source, other, group, groups, C)

    if C.STEP == "expand":
        tl.store(out + index, _hadamard(x), (group < groups) & (index < length))
    else:
        TOP: tl.constexpr = (1 << C.BITS - 1) - 1
        bits = (tl.maximum(tl.max(tl.abs(x), 1)[:, None] / TOP, 1e-30).to(tl.int32, bitcast=True) + 0x8000) >> 16
        levels = tl.floor(x / (bits << 16).to(tl.float32, bitcast=True) + 0.5)
        codes = tl.minimum(tl.maximum(levels, -TOP), TOP).to(tl.int32)
        if C.BITS == 4:
            low, high = tl.split(tl.reshape(codes + 8, (C.GROUPS, 16, 2)))
            codes = low | high << 4
        values, scales = _places(out, slice, group, groups, C)
        tl.store(values, codes.to(tl.uint8), group < groups)
        tl.store(scales, bits.to(tl.int16), group < groups)


class TritonCodec(Codec):
    def __init__(self, stream: Stream, bits: int) -> None:
        super().__init__(bits)
        self._stream = stream

    def compress(self, values: Tensor, slices: int) -> Tensor:
        groups = self.groups_of(values, slices)
        out = values.new_empty((slices, groups * self.group_bytes), dtype=torch.uint8)
        self._recode("compress", values, out, len(values), out.shape)
        return out

    def add(self, slices: Tensor) -> Tensor:
        out = slices.new_empty(slices.shape[1])
        self._recode("add", slices, out, 0, slices.shape)
        return out

    def expand(self, slices: Tensor, out: Tensor) -> None:
        self._recode("expand", slices, out, len(out), slices.shape)

    def fault(self, dtype: torch.dtype) -> str | None:
        """Returns why the kernels cannot be used, or None if a sum of two ranks' values comes out as torch's does."""
        values = torch.randn(2**13, generator=torch.Generator().manual_seed(0)).to(dtype).to(self._stream.device)

        def summed(codec: Codec) -> Tensor:
            out = torch.zeros_like(values[: len(values) // 2])
            codec.expand(codec.add(codec.compress(values, 2))[None], out)
            return out.float()

        wanted = summed(Codec(self.bits))
        try:
            error = (summed(self) - wanted).norm() / wanted.norm()
        except Exception as failure:  # Compilers raise all kinds.
            return cause_of(failure)
        return None if error < 0.5 / 2 ** (self.bits - 1) + 0.02 else "it is wrong"  # A tie may round either way.

    def _recode(self, step: str, source: Tensor, out: Tensor, length: int, shape: torch.Size) -> None:
        sizes = Constants(STEP=step, BITS=self.bits, GROUPS=64)
        groups = shape[1] // self.group_bytes
        programs = blocks(groups, sizes.GROUPS) * (1 if step == "add" else shape[0])
        self._stream.launch(Task(_recode, programs, (source, out, length, groups // 8, shape[0]), sizes, (out,)))
        self._stream.flush()  # a collective comes next
