"""What a trainer wants to know of how a completion was made: by which weights, and through which experts."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moonlet.inputs.chat.events import Event, Finish, WeightVersionSpan


@dataclass(slots=True)
class Provenance:
    routed_experts: list[NDArray[Any]] = field(default_factory=list)  # each is [tokens, layers, top_k]
    _versions: list[str] = field(default_factory=list)
    _starts: list[int] = field(default_factory=list)  # the first token of each version
    _version: str | None = None  # of the last token
    _num_tokens: int = 0

    def add_token(self, weight_version: str) -> None:
        if weight_version != self._version:
            self._version = weight_version
            self._versions.append(weight_version)
            self._starts.append(self._num_tokens)
        self._num_tokens += 1

    def added_to(self, events: list[Event]) -> list[Event]:
        """Returns a completion's last events, with a `Finish` that says all this."""
        *earlier, finish = events
        assert isinstance(finish, Finish)
        bounds = pairwise([*self._starts, self._num_tokens])
        spans = [WeightVersionSpan(version, *bound) for version, bound in zip(self._versions, bounds, strict=True)]
        routed_experts = None
        if self.routed_experts:
            # The core may have accepted draft tokens beyond the completion's end.
            num_routed = finish.usage.prompt_tokens + finish.usage.completion_tokens - 1
            routed_experts = np.concatenate(self.routed_experts)[:num_routed]
        return [*earlier, replace(finish, weight_versions=spans, routed_experts=routed_experts)]
