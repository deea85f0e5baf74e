"""What the worker needs of a model that drafts tokens from its target's hidden states."""

from typing import Protocol

from torch import Tensor

from moonlet.layers.decoder import LayerStack


class DraftModel(LayerStack, Protocol):
    """Its row for a position pairs a state of that position with the token after it, and predicts the token after that.

    The state comes from the target. At a position that the target has not computed yet, it is the draft model's own
    last output. All states are float32 `[rows, hidden]`.
    """

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        """Turns the target's `[rows, layers, hidden]` into one state for each row."""

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        """Returns the rows that `forward` takes."""

    def states(self, rows: Tensor) -> Tensor:
        """Returns the output states in the rows that `forward` has left."""

    def propose(self, states: Tensor) -> Tensor:
        """Returns the likeliest token after each output state, as the target numbers it."""

    def feed_back(self, states: Tensor) -> Tensor:
        """Turns the output at one position into the input state of the next."""
