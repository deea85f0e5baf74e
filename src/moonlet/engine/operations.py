"""What the front can have every core do besides generating. Each operation is answered, with its error if it fails."""

from typing import Literal

import msgspec

from moonlet.weights.lora.factors import Factors
from moonlet.weights.update import WeightUpdate

PauseMode = Literal["abort", "wait", "keep"]


class _Operation(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The tag tells the receiver which operation it is."""


class AddAdapter(_Operation, frozen=True):
    id: int
    factors: dict[str, Factors]


class RemoveAdapter(_Operation, frozen=True):
    """The adapter goes once no sequence uses it."""

    id: int


class Pause(_Operation, frozen=True):
    """New requests wait from now on. Running ones are ended, finished or frozen, and then this is answered."""

    mode: PauseMode


class Resume(_Operation, frozen=True):
    pass


# The rest are for a core that is paused.


class ClearCache(_Operation, frozen=True):
    """Empties the prefix cache. Frozen sequences will be computed again from their first token."""

    release: bool  # whether the cache's memory is given back too, until `RestoreCache`


class RestoreCache(_Operation, frozen=True):
    pass


class OffloadWeights(_Operation, frozen=True):
    keep_in_ram: bool  # whether a GPU's weights go to the host's memory, and not to a file


class RestoreWeights(_Operation, frozen=True):
    pass


class PrepareWeights(_Operation, frozen=True):
    """Loads new weights beside the old ones, which stay in use."""

    update: WeightUpdate


class FinishWeights(_Operation, frozen=True):
    """Follows `PrepareWeights`, while the cache is released. A core that is to commit and cannot, stops."""

    commit: bool  # Otherwise the new weights are dropped.


Operation = (
    AddAdapter
    | RemoveAdapter
    | Pause
    | Resume
    | ClearCache
    | RestoreCache
    | OffloadWeights
    | RestoreWeights
    | PrepareWeights
    | FinishWeights
)
