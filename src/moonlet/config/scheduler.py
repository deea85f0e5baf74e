"""How much work a step and a sequence may hold."""

from dataclasses import dataclass
from typing import Literal

from moonlet.config.options import Options, option


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(Options):
    max_model_len: int | None = option(None, minimum=1)
    max_num_seqs: int = option(256, minimum=1)
    max_num_batched_tokens: int | None = option(None, minimum=1)
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"

    def step_tokens(self, gpu: bool) -> int:
        """Returns the token budget of a step."""
        return self.max_num_batched_tokens or (8192 if gpu else 1024)

    def max_rows(self, gpu: bool) -> int:
        """Returns the most rows that a layer is given at once. A GPU's warm-up may have more than any step."""
        return max(self.step_tokens(gpu), 1024)
