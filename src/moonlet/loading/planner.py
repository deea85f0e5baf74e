"""Whether a model fits some hardware, before any download, and what would make it fit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.hardware import Hardware
from moonlet.loading.memory_plan import DoesNotFit, MemoryPlan
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.loading.placement import described, plan_rank
from moonlet.weights.policy import Policy


def rank_budget(settings: EngineConfig, hardware: Hardware, own: int, neighbours: Sequence[int]) -> int:
    """Ranks on one machine's CPUs share equally what the weights of them all, `neighbours`, leave over.

    If they leave nothing, each has room for the same part of its own.
    """
    budget, weights = hardware.budget(settings), sum(neighbours)
    if hardware.gpus:
        return budget
    return own + (budget - weights) // len(neighbours) if budget >= weights else own * budget // weights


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
        last = range(settings.parallel.all_ranks)[
            -settings.parallel.ranks :
        ]  # that engine stands for all: no share is larger
        return [self.spec.estimate(policy, rank) for rank in last] * settings.parallel.data_parallel_size

    @cached_property
    def whole(self) -> MemoryNeeds:
        """Of the same model on a single rank."""
        sizes = dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "nnodes"), 1)
        return self.changed(**sizes, node_rank=0, data_parallel_size_local=None, data_parallel_start_rank=0).ranks[0]

    @cached_property
    def plans(self) -> list[MemoryPlan]:
        settings, plans = self.spec.settings, []
        local = settings.parallel.local_ranks or settings.parallel.ranks
        for rank, needs in enumerate(self.ranks):
            neighbours = [other.held_bytes for other in self.ranks[rank // local * local :][:local]]
            budget = rank_budget(settings, self.hardware, needs.held_bytes, neighbours)
            plans.append(plan_rank(settings, needs, budget, partial(self.hardware.host_budget, local)))
        return plans

    def memory(self) -> MemoryPlan:
        return tightest(self.plans)

    @cached_property
    def placed(self) -> list[MemoryNeeds]:
        """The ranks, with their experts where the plans have them."""
        if not self.runs:
            return self.ranks
        return [needs.under(plan.offload) for needs, plan in zip(self.ranks, self.plans, strict=True)]

    @property
    def runs(self) -> bool:
        with contextlib.suppress(LoadError):
            return bool(self.plans)
        return False

    @property
    def fits(self) -> bool:
        """With no expert moved."""
        return self.runs and not any(needs.moved_bytes for needs in self.placed)

    def notice(self, placed: Sequence[MemoryNeeds], bandwidth: float | None = None) -> str:
        """One line on the experts that are moved, if any are, with the flags that would spare that."""
        settings = self.spec.settings
        if not (line := described(settings, placed, bandwidth)):
            idle = settings.offload.moves_experts and not any(needs.expert_bytes for needs in placed)
            return "The flags that move experts have no effect: this model has none." * idle
        if settings.offload.moves_experts:
            return line
        remedies = " or ".join(self._remedies(lambda layout: layout.fits))
        return f"The model does not fit, so {line}" + f" It would fit with {remedies}." * bool(remedies)

    def changed(self, **settings: object) -> "Layout":
        return Layout(self.spec.changed(**settings), self.hardware)

    def check(self) -> MemoryPlan:
        try:
            return self.memory()
        except DoesNotFit as error:
            raise self.advised(error) from None

    def advised(self, error: DoesNotFit) -> DoesNotFit:
        """The error, with the flags that would mend it. None of them is ever applied unasked."""
        remedies = " or ".join(self._remedies(lambda layout: layout.runs))
        return DoesNotFit(f"{error} " + (f"It would fit with {remedies}." if remedies else "It needs more hardware."))

    def _remedies(self, good: Callable[["Layout"], bool]) -> Iterator[str]:
        settings = self.spec.settings
        more = range(
            settings.parallel.ranks + 1, self.hardware.gpus // max(1, len(settings.parallel.local_engines)) + 1
        )
        shared = settings.parallel.data_parallel_size > 1 and settings.parallel.pipeline_parallel_size == 1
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
            yield from next(([flags] for flags, changes in kind.items() if good(self.changed(**changes))), [])
