"""What a recurrent layer gets as its cache."""

from dataclasses import dataclass

from torch import Tensor

from moonlet.cache.spec import StateSpec
from moonlet.kernels.interface import Ops
from moonlet.layers.batch import ForwardBatch


@dataclass(frozen=True)
class RecurrentCache:
    ops: Ops
    spec: StateSpec
    states: tuple[Tensor, ...]  # float32 [slots, *shape], for each of the spec's shapes
    tentative_inputs: Tensor  # float32 [rows, input width]. The worker collects them after the step.

    def advance(self, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes `[rows, input width]` through the states of their sequences, and returns the recurrence's outputs."""
        assert batch.states and batch.tentative_rows is not None
        if count := len(batch.tentative_rows):
            self.ops.embed(inputs, batch.tentative_rows, 1.0, self.tentative_inputs[:count])  # This gathers rows.
        outputs: Tensor = self.spec.advance(inputs, self.states, batch.states)
        return outputs
