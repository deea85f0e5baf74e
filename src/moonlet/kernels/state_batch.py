"""What the ops of a recurrent layer know about a step."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class StateBatch:
    """Which rows go through which states. The tensors are int32, and only the device may know their values.

    A sequence's rows are consecutive, and it may have none. Every row gets an output, as if all rows before it had
    changed the state. But the state that is left in the slot is the one after the first `num_kept` rows. The others
    are tentative, as draft tokens are, and there are few of them.

    The rows that pad a batch share a spare slot and keep nothing, so an op must not write a state for which
    `num_kept` is 0.
    """

    query_starts: Tensor  # [sequences + 1]
    slots: Tensor  # [sequences]: the index of each one's state
    num_kept: Tensor  # [sequences]
    decoding: int = 0  # This many sequences at the start are known to be short: a token and its draft tokens.
    decoding_length: int = 1  # None of those has more rows than this.
