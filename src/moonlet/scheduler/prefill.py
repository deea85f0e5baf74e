"""Shares the part of a step that decoding has left among the prompts, and decides which of them are admitted."""

import heapq
from collections.abc import Callable, Collection, Iterator

from moonlet.scheduler.budget import StepBudget
from moonlet.scheduler.sequence import Sequence, queue_order
from moonlet.scheduler.tenants import TenantQueue, in_turn

# A prompt may pass the one at the head of its queue if that one has this many times as much left to compute.
_SHORT_PROMPT_RATIO = 4


class PrefillPlanner:
    """It plans one step. Each tenant with prompts gets an equal share, and what one leaves goes to the others."""

    def __init__(self, admit: Callable[[Sequence], bool], step_tokens: int, num_free_rows: int) -> None:
        """`admit` starts a waiting sequence if there is room for it."""
        self._admit = admit
        self._step_tokens = step_tokens
        self._num_free_rows = num_free_rows
        self._stops: dict[Sequence, int] = {}
        # Once a sequence whose turn it is does not fit, none after it is admitted. Otherwise a large one could starve.
        self._blocked = False

    def plan(self, queues: Collection[TenantQueue], budget: StepBudget) -> dict[Sequence, int]:
        """Returns the position up to which the step computes each prompt."""
        with_prompts = [
            queue
            for queue in in_turn(queues)
            if queue.waiting or any(sequence.is_prefilling for sequence in queue.running)
        ]
        for index, queue in enumerate(with_prompts):
            share = budget.split_off(len(with_prompts) - index)
            self._serve_tenant(queue, share)
            budget.give_back(share)
        # What the later tenants have left over goes to the earlier ones, which have had their free media item.
        budget.has_encoded = True
        for queue in with_prompts[:-1]:
            self._serve_in_order(queue, budget)
        return self._stops

    def _serve_tenant(self, queue: TenantQueue, budget: StepBudget) -> None:
        """Short prompts get up to half of the budget, so they never wait for a long one and never starve it."""
        if not budget.tokens:
            return
        first = next(self._prompts_in_order(queue))
        if first.allocation or self._admit_in_turn(first):
            max_short_tokens = min(self._step_tokens, first.num_uncomputed_tokens // _SHORT_PROMPT_RATIO)
            if max_short_tokens and budget.tokens > 1:
                half = budget.split_off(2)
                self._serve_short_prompts(queue, half, max_short_tokens)
                budget.give_back(half)
        self._serve_in_order(queue, budget)

    def _serve_short_prompts(self, queue: TenantQueue, budget: StepBudget, max_tokens: int) -> None:
        for sequence in queue.running:
            if sequence.is_prefilling and sequence.num_uncomputed_tokens <= max_tokens:
                self._grant(sequence, budget)
        for sequence in [each for each in queue.waiting if each.num_uncached_tokens <= max_tokens]:
            if self._blocked or not budget.tokens or not self._admit(sequence):
                break
            self._grant(sequence, budget)

    def _serve_in_order(self, queue: TenantQueue, budget: StepBudget) -> None:
        # Loading from a slower tier counts like computing. Otherwise many requests with one new prefix would all be
        # admitted at once, and all miss it.
        loading_tokens = 0
        for sequence in self._prompts_in_order(queue):
            if not budget.tokens:
                return
            if sequence.allocation is None and loading_tokens < self._step_tokens:
                self._admit_in_turn(sequence)
            if sequence.allocation is None:
                break
            self._grant(sequence, budget)
            if sequence.allocation.loading:
                loading_tokens += sequence.num_uncomputed_tokens
        # A sequence that could not be admitted must not hold up the running ones behind it.
        for sequence in queue.running:
            if budget.tokens and sequence.is_prefilling:
                self._grant(sequence, budget)

    def _prompts_in_order(self, queue: TenantQueue) -> Iterator[Sequence]:
        prefilling = [sequence for sequence in queue.running if sequence.is_prefilling]
        admissible = queue.waiting[: self._num_free_rows + 1]  # The last of these is sure to find no row.
        return iter(heapq.merge(prefilling, admissible, key=queue_order))

    def _admit_in_turn(self, sequence: Sequence) -> bool:
        self._blocked = self._blocked or not self._admit(sequence)
        return not self._blocked

    def _grant(self, sequence: Sequence, budget: StepBudget) -> None:
        """Adds as much of a running sequence's prompt to the step as the budget allows."""
        assert sequence.allocation
        if sequence.paused or sequence.allocation.loading:
            return
        start = self._stops.get(sequence, sequence.num_computed_tokens)
        stop = budget.spend(sequence, start)
        if stop > start:
            self._stops[sequence] = stop
