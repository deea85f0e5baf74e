"""The low-rank updates that LoRA adapters add to a weight, in the one layout that every backend reads.

An update is B A, where A is `[rank, inputs]` and B is `[outputs, rank]`. The kernels find each adapter's matrices
through a table of addresses. So an adapter takes only the memory that its own rank needs, and a captured step stays
valid while adapters come and go.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_ADAPTER = -1  # the slot of a row that belongs to the base model
BLOCK = 64  # inputs and outputs are padded with zeros to a multiple of this
DESCRIPTOR_FIELDS = 5  # the address of a segment's values and that of its scales, its rank, its start and its stop


class Segment(NamedTuple):
    """One adapter's update to the outputs [start, stop) of each matrix of a stack.

    A matrix's values are A as `[rank, inputs]`, followed by B as `[outputs / BLOCK, rank, BLOCK]`. In int8, which
    only a CPU takes, the rank is even and two components lie side by side: `[outputs / BLOCK, rank / 2, BLOCK, 2]`.
    """

    values: Tensor  # [matrices, rank * (padded inputs + padded outputs)]
    scales: Tensor  # float32 [matrices, rank]. Each component of A x is multiplied by its own.
    start: int
    stop: int

    @classmethod
    def pack(cls, a: Tensor, b: Tensor, scales: Tensor, start: int, dtype: torch.dtype) -> "Segment":
        """Takes float32 `[matrices, rank, inputs]`, `[matrices, outputs, rank]` and `[matrices, rank]`."""
        b = b.mT
        stop = start + b.shape[2]
        if dtype == torch.int8:
            extra = a.shape[1] % 2
            a, a_steps = _rounded(F.pad(a, (0, 0, 0, extra)))
            b, b_steps = _rounded(F.pad(b, (0, 0, 0, extra)))
            scales = F.pad(scales, (0, extra)) * a_steps * b_steps
        a = _padded(a.to(dtype))
        b = _padded(b.to(dtype)).unflatten(2, (-1, BLOCK)).transpose(1, 2)
        if dtype == torch.int8:
            b = b.unflatten(2, (-1, 2)).transpose(3, 4)
        return cls(torch.cat((a.flatten(1), b.flatten(1)), dim=1), scales.contiguous(), start, stop)

    @property
    def rank(self) -> int:
        return self.scales.shape[1]

    def unpacked(self, values: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
        """Returns A and B of some rows of `self.values`, as `[rows, rank, inputs]` and `[rows, outputs, rank]`."""
        a_size = self.rank * (inputs + -inputs % BLOCK)
        a = values[:, :a_size].unflatten(1, (self.rank, -1))
        together = 2 if self.values.dtype == torch.int8 else 1
        b = values[:, a_size:].unflatten(1, (-1, self.rank // together, BLOCK, together))
        b = b.transpose(2, 3).reshape(len(values), -1, self.rank)
        return a[:, :, :inputs], b[:, : self.stop - self.start]

    def factors(self, matrix: int, inputs: int) -> tuple[Tensor, Tensor]:
        """Returns one matrix's A with the scales applied, and its B, in float32."""
        a, b = self.unpacked(self.values[matrix, None].float(), inputs)
        return a[0] * self.scales[matrix, :, None], b[0]


class LowRankTable:
    """The updates to one stack of matrices, for each slot that may hold an adapter."""

    def __init__(
        self, shape: tuple[int, int, int], slots: int, max_segments: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`shape` is the stack's matrices, outputs and inputs. A gated matrix has both the gate's and the up's."""
        self.count, self.outputs, self.inputs = shape
        self.dtype = dtype
        # A segment of rank 0 is not there.
        self.descriptors = torch.zeros((slots, max_segments, DESCRIPTOR_FIELDS), dtype=torch.int64, device=device)
        self.segments: dict[int, list[Segment]] = {}  # by slot. They own the memory that the descriptors point at.
        self.version = 0  # counts the changes

    def set_slot(self, slot: int, segments: Sequence[Segment]) -> None:
        """Copies the segments to the table's device, unless they are there. None of them may share an output."""
        if not segments and slot not in self.segments:
            return
        device = self.descriptors.device
        placed = [each._replace(values=each.values.to(device), scales=each.scales.to(device)) for each in segments]
        rows = [[each.values.data_ptr(), each.scales.data_ptr(), each.rank, each.start, each.stop] for each in placed]
        rows += [[0] * DESCRIPTOR_FIELDS] * (self.descriptors.shape[1] - len(rows))
        self.descriptors[slot].copy_(torch.tensor(rows))
        self.segments[slot] = placed
        self.version += 1


def low_rank(
    x: Tensor,
    table: LowRankTable,
    slots: Tensor,
    out: Tensor,
    scale: float,
    accumulate: bool,
    first: int,
    chosen: Tensor | None,
    weights: Tensor | None,
) -> None:
    """The plain form of `Backend.low_rank`, which reads the slots on the host."""
    looks_up = not x.is_floating_point()
    matrices = matrices_met(x, first, chosen)
    updates = torch.zeros((*matrices.shape, table.outputs), device=x.device)

    for slot in slots.unique().tolist():
        for matrix in matrices[slots == slot].unique().tolist():
            if not 0 <= matrix < table.count:
                continue
            tokens, places = torch.where((slots[:, None] == slot) & (matrices == matrix))
            for segment in table.segments.get(slot, ()):
                a, b = segment.factors(matrix, table.inputs)
                if looks_up:
                    columns = x[tokens] - first
                    nearest = columns.clamp(0, table.inputs - 1)
                    shrunk = a.T[nearest] * (columns == nearest)[:, None]
                else:
                    shrunk = (x[tokens, places] if x.ndim == 3 else x[tokens]).float() @ a.T
                updates[tokens, places, segment.start : segment.stop] = shrunk @ b.T
    write_updates(scale * updates, weights, out, accumulate)


def matrices_met(x: Tensor, first: int, chosen: Tensor | None) -> Tensor:
    """Returns `[tokens, heads]`, the place in the stack of the matrix that each head meets."""
    if chosen is not None:
        return chosen - first
    heads = x.shape[1] if x.ndim == 3 else 1
    return torch.arange(heads, device=x.device).expand(len(x), heads) + (first if x.is_floating_point() else 0)


def write_updates(updates: Tensor, weights: Tensor | None, out: Tensor, accumulate: bool) -> None:
    if weights is not None:
        updates = (updates * weights[:, :, None]).sum(1)
    updates = updates.view(out.shape)
    out.copy_(out + updates if accumulate else updates)


def _padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[-1] % BLOCK))


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row as whole numbers from -127 to 127, and what a 1 is worth in that row."""
    steps = rows.abs().amax(-1).clamp(min=1e-18) / 127
    return (rows / steps[..., None]).round(), steps
