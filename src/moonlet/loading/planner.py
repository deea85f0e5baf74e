"""Whether a model fits some hardware, before any download, and what would make it fit."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from moonlet.errors import LoadError
from moonlet.loading.hardware import Hardware
from moonlet.loading.memory_plan import DoesNotFit, MemoryPlan, plan_memory
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.settings import Settings
from moonlet.weights.policy import Policy


def rank_budget(settings: Settings, hardware: Hardware, own: int, neighbours: Sequence[int]) -> int:
    """Ranks on one machine's CPUs share equally what the weights of them all, `neighbours`, leave over."""
    budget = hardware.budget(settings)
    return budget if hardware.gpus else own + (budget - sum(neighbours)) // len(neighbours)


def tightest(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Rank 0's plan, with no more pages than every rank has."""
    pages, length = min(plan.pages for plan in plans), min(plan.context_length for plan in plans)
    return replace(plans[0], pages=pages, context_length=length)


@dataclass(frozen=True)
class Layout:
    """A model split as its settings say, on machines that are all like this one."""

    spec: ModelSpec
    hardware: Hardware

    @cached_property
    def ranks(self) -> list[MemoryNeeds]:
        settings = self.spec.settings
        policy = Policy.of(settings, bool(self.hardware.gpus))
        last = range(settings.all_ranks)[-settings.ranks :]  # that engine stands for all: no share is larger
        return [self.spec.estimate(policy, rank) for rank in last] * settings.data_parallel_size

    @cached_property
    def whole(self) -> MemoryNeeds:
        """Of the same model on a single rank."""
        sizes = dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "nnodes"), 1)
        return self.changed(**sizes, node_rank=0, data_parallel_size_local=None, data_parallel_start_rank=0).ranks[0]

    def memory(self) -> MemoryPlan:
        settings, plans = self.spec.settings, []
        local = settings.local_ranks or settings.ranks
        for rank, needs in enumerate(self.ranks):
            neighbours = [other.held_bytes for other in self.ranks[rank // local * local :][:local]]
            budget = rank_budget(settings, self.hardware, needs.held_bytes, neighbours)
            plans.append(plan_memory(settings, needs, budget))
        return tightest(plans)

    @property
    def fits(self) -> bool:
        with contextlib.suppress(LoadError):
            return bool(self.memory())
        return False

    def changed(self, **settings: object) -> "Layout":
        return Layout(self.spec.changed(**settings), self.hardware)

    def check(self) -> MemoryPlan:
        try:
            return self.memory()
        except DoesNotFit as error:
            raise self.advised(error) from None

    def advised(self, error: DoesNotFit) -> DoesNotFit:
        """The error, with the flags that would mend it. None of them is ever applied unasked."""
        remedies = " or ".join(self._remedies())
        return DoesNotFit(f"{error} " + (f"It would fit with {remedies}." if remedies else "It needs more hardware."))

    def _remedies(self) -> Iterator[str]:
        settings = self.spec.settings
        more = range(settings.ranks + 1, self.hardware.gpus // max(1, len(settings.local_engines)) + 1)
        shared = settings.data_parallel_size > 1 and settings.pipeline_parallel_size == 1
        kinds: list[dict[str, dict[str, object]]] = [
            {"--max-model-len auto": {"max_model_len": None}},
            {f"--tensor-parallel-size {n}": {"tensor_parallel_size": n, "pipeline_parallel_size": 1} for n in more},
            {"--enable-expert-parallel": {"enable_expert_parallel": True}} if shared else {},
            {"--no-speech": {"speech": False}, "--language-model-only": {"language_model_only": True}},
            {
                "--quantization int8": {"quantization": "int8"},
                "--quantization int4": {"quantization": "int4"},
                "--quantization int4 --no-speech": {"quantization": "int4", "speech": False},
            },
        ]
        for kind in kinds:  # the mildest of each
            yield from next(([flags] for flags, changes in kind.items() if self.changed(**changes).fits), [])
