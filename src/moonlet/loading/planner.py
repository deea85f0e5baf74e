"""Finds out, before any download, whether a model fits some hardware, and which flags would make it fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.hardware import Hardware
from moonlet.loading.memory_plan import DoesNotFit, MemoryPlan
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.loading.placement import describe_offload, plan_rank
from moonlet.weights.policy import QUANTIZED, Policy

Remedies = dict[str, dict[str, object]]  # flags as a user would type them, and the settings that they change


def rank_budget(settings: EngineConfig, hardware: Hardware, own_weights: int, local_weights: Sequence[int]) -> int:
    """Returns one rank's memory. `local_weights` has the size of the weights of every rank on its machine.

    A GPU rank has its own memory. CPU ranks share equally what their weights leave over. If the weights do not fit,
    each rank gets the same fraction of what its own need.
    """
    budget = hardware.budget(settings)
    if hardware.gpus:
        return budget
    all_weights = sum(local_weights)
    if budget < all_weights:
        return own_weights * budget // all_weights
    return own_weights + (budget - all_weights) // len(local_weights)


def tightest(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Returns the first plan, cut down to the pages, the slots and the context that every rank has."""
    pages = min(plan.pages for plan in plans)
    context_length = min(plan.context_length for plan in plans)
    slots = min((plan.slots for plan in plans if plan.slots), default=0)
    return replace(plans[0], pages=pages, context_length=context_length, slots=slots)


@dataclass(frozen=True)
class Layout:
    """A model that is split as its settings say, over machines that all have this hardware."""

    spec: ModelSpec
    hardware: Hardware

    @cached_property
    def ranks(self) -> list[MemoryNeeds]:
        """The needs of every rank, before any expert is offloaded."""
        parallel = self.spec.settings.parallel
        policy = Policy.of(self.spec.settings, bool(self.hardware.gpus))
        # The last data-parallel engine stands for all, since no other has a larger share of the experts.
        last_engine = range(parallel.all_ranks - parallel.ranks, parallel.all_ranks)
        ranks = [self.spec.estimate(policy, rank) for rank in last_engine]
        return [needs.among([each.cache for each in ranks]) for needs in ranks] * parallel.data_parallel_size

    @cached_property
    def whole(self) -> MemoryNeeds:
        """The needs of the same model on a single rank."""
        single = self.changed(
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            data_parallel_size=1,
            data_parallel_size_local=None,
            data_parallel_start_rank=0,
            nnodes=1,
            node_rank=0,
        )
        return single.ranks[0]

    @cached_property
    def plans(self) -> list[MemoryPlan]:
        settings = self.spec.settings
        ranks_per_machine = settings.parallel.ranks_per_machine
        host_budget = partial(self.hardware.host_budget, ranks_per_machine)
        plans = []
        for first in range(0, len(self.ranks), ranks_per_machine):
            machine = self.ranks[first : first + ranks_per_machine]
            local_weights = [needs.resident_bytes for needs in machine]
            for needs in machine:
                budget = rank_budget(settings, self.hardware, needs.resident_bytes, local_weights)
                plans.append(plan_rank(settings, needs, budget, host_budget))
        return plans

    @cached_property
    def placed(self) -> list[MemoryNeeds]:
        """The needs of every rank, with its experts where its plan puts them."""
        if not self.runs:
            return self.ranks
        return [needs.with_offload(plan.offload) for needs, plan in zip(self.ranks, self.plans, strict=True)]

    @property
    def has_experts(self) -> bool:
        return any(needs.expert_bytes for needs in self.ranks)

    @property
    def runs(self) -> bool:
        """Whether the model can start, if need be with experts offloaded."""
        try:
            return bool(self.plans)
        except LoadError:
            return False

    @property
    def fits(self) -> bool:
        """Whether the model can start with no expert offloaded."""
        return self.runs and not any(needs.offloaded_bytes for needs in self.placed)

    @property
    def ignores_quantization(self) -> bool:
        """Whether --quantization asks for int8 or int4, and no matrix of a quantized checkpoint would change."""
        if self.spec.settings.model.quantization not in QUANTIZED or not self.spec.checkpoint.quantization:
            return False
        return self.whole.bytes_by_format == self.changed(quantization=None).whole.bytes_by_format

    def changed(self, **flags: object) -> "Layout":
        return Layout(self.spec.changed(**flags), self.hardware)

    def memory(self) -> MemoryPlan:
        return tightest(self.plans)

    def check(self) -> MemoryPlan:
        """Returns the plan, or raises the error with which a start would end."""
        self.check_quantization()
        try:
            return self.memory()
        except DoesNotFit as error:
            raise self.with_advice(error) from None

    def check_quantization(self) -> None:
        """A --quantization that changes nothing is accepted only if it names the format that is stored."""
        asked = self.spec.settings.model.quantization
        if self.ignores_quantization and asked not in self.whole.bytes_by_format:
            raise LoadError(
                f"--quantization {asked} would change nothing, since {self.spec.checkpoint.name} is stored as "
                f"{self.whole.weight_formats}; leave the flag out."
            )

    def notice(self, placed: Sequence[MemoryNeeds], bandwidth: float | None = None) -> str:
        """Returns a line on the offloaded experts, with the flags that would avoid offloading, or an empty string."""
        settings = self.spec.settings
        line = describe_offload(settings, placed, bandwidth)
        if settings.offload.moves_experts and not any(needs.expert_bytes for needs in placed):
            return "The flags that move experts have no effect: this model has none."
        if settings.offload.moves_experts or not line:
            return line
        line = f"The model does not fit, so {line}"
        remedies = self._remedies(lambda layout: layout.fits)
        return f"{line} It would fit with {remedies}." if remedies else line

    def with_advice(self, error: DoesNotFit) -> DoesNotFit:
        """Adds the flags that would make the model run. None of them is ever applied unless the user gives it."""
        remedies = self._remedies(lambda layout: layout.runs)
        advice = f"It would fit with {remedies}." if remedies else "It needs more hardware."
        return DoesNotFit(f"{error} {advice}")

    def _remedies(self, works: Callable[["Layout"], bool]) -> str:
        """Names the mildest remedy of each kind that works."""
        found = []
        for remedies in self._remedies_by_kind():
            for flags, changes in remedies.items():
                if works(self.changed(**changes)):
                    found.append(flags)
                    break
        return " or ".join(found)

    def _remedies_by_kind(self) -> list[Remedies]:
        """Within a kind, the mildest comes first."""
        parallel = self.spec.settings.parallel
        gpus_per_engine = self.hardware.gpus // max(1, len(parallel.local_engines))
        more_gpus: Remedies = {
            f"--tensor-parallel-size {count}": {"tensor_parallel_size": count, "pipeline_parallel_size": 1}
            for count in range(parallel.ranks + 1, gpus_per_engine + 1)
        }
        can_share_experts = (
            self.has_experts and parallel.data_parallel_size > 1 and parallel.pipeline_parallel_size == 1
        )
        has_mtp_head = self.ranks[0].has_mtp_head
        return [
            {"--max-model-len auto": {"max_model_len": None}},
            more_gpus,
            {"--enable-expert-parallel": {"enable_expert_parallel": True}} if can_share_experts else {},
            {"--speculative-config none": {"speculative_config": {"method": "none"}}} if has_mtp_head else {},
            {"--no-speech": {"speech": False}, "--language-model-only": {"language_model_only": True}},
            {
                "--quantization int8": {"quantization": "int8"},
                "--quantization int4": {"quantization": "int4"},
                "--quantization int4 --no-speech": {"quantization": "int4", "speech": False},
            },
        ]
