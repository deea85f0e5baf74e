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

    def __init__(
        self,
        admit: Callable[[Sequence], bool],
        waits_for_older: Callable[[Sequence], bool],
        awaits_snapshot: Callable[[Sequence], bool],
        max_stop: Callable[[Sequence, int], int],
        step_tokens: int,
        num_free_rows: int,
    ) -> None:
        """`admit` starts a waiting sequence if there is room for it.

        `max_stop` is told where a prompt's chunk could end, and returns how far the cache lets it go.
        """
        self._admit = admit
        self._waits_for_older = waits_for_older
        self._awaits_snapshot = awaits_snapshot
        self._max_stop = max_stop
        self._step_tokens = step_tokens
        self._num_free_rows = num_free_rows
        self._stops: dict[Sequence, int] = {}
        self._blocked = not num_free_rows  # Once it is set, no more sequences are admitted in this step.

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
        if first.allocation is None:
            self._admit_in_turn(first)
        max_short_tokens = _tokens_left(first) // _SHORT_PROMPT_RATIO
        if max_short_tokens and budget.tokens > 1:
            half = budget.split_off(2)
            self._serve_short_prompts(queue, half, max_short_tokens)
            budget.give_back(half)
        self._serve_in_order(queue, budget)

    def _serve_short_prompts(self, queue: TenantQueue, budget: StepBudget, max_tokens: int) -> None:
        """The shortest goes first."""
        short = [each for each in queue.running if each.is_prefilling and each.num_uncomputed_tokens <= max_tokens]
        if not self._blocked:
            short += [each for each in queue.waiting if each.num_uncached_tokens <= max_tokens]
        has_room = True
        for sequence in sorted(short, key=_tokens_left):
            if not budget.tokens:
                return
            if sequence.allocation is None and has_room:
                has_room = self._admit(sequence)
            if sequence.allocation:
                self._grant(sequence, budget)

    def _serve_in_order(self, queue: TenantQueue, budget: StepBudget) -> None:
        # Loading from a slower tier counts like computing. Otherwise many requests with one new prefix would all be
        # admitted at once, and all miss it.
        loading_tokens = 0
        for sequence in self._prompts_in_order(queue):
            if not budget.tokens:
                return
            may_admit = sequence.allocation is None and loading_tokens < self._step_tokens
            if may_admit and not self._awaits_snapshot(sequence):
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

    def _admit_in_turn(self, sequence: Sequence) -> None:
        """Others may pass a sequence that does not fit, for as long as older sequences keep it out anyway.

        After that none is admitted before it, or a large one could starve.
        """
        if not self._blocked and not self._admit(sequence):
            self._blocked = not self._waits_for_older(sequence)

    def _grant(self, sequence: Sequence, budget: StepBudget) -> None:
        """Adds as much of a running sequence's prompt to the step as the budget allows."""
        assert sequence.allocation
        if sequence.paused or sequence.allocation.loading:
            return
        start = self._stops.get(sequence, sequence.num_computed_tokens)
        stop = budget.spend(sequence, start, self._max_stop(sequence, start + budget.tokens))
        if stop > start:
            self._stops[sequence] = stop


def _tokens_left(sequence: Sequence) -> int:
    return sequence.num_uncomputed_tokens if sequence.allocation else sequence.num_uncached_tokens
