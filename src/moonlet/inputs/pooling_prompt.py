"""An input of a pooling model, as the engine's core takes it."""

from typing import NamedTuple

from moonlet.inputs.prompt import Prompt


class PoolingPrompt(NamedTuple):
    prompt: Prompt
    second_start: int | None = None  # An encoder's tokens have type 1 from here on.
    first_pooled: int = 0  # The tokens before this one are left out of the pooling.
    per_token: bool = False  # Whether each token's result is wanted, and nothing is pooled.
