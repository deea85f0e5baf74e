"""Decides what each step computes, and records what came of it. It works on integers alone."""

import itertools
import time
from collections import abc
from dataclasses import dataclass

from moonlet.cache.connector import PageTransfers
from moonlet.cache.layout import PLAIN, WINDOW_HEADROOM, CacheLayout
from moonlet.cache.manager import CacheManager
from moonlet.cache.snapshots import StateCopies
from moonlet.scheduler import tenants
from moonlet.scheduler.budget import StepBudget
from moonlet.scheduler.output import LAST_SAMPLED, Chunk, ModelOutput, SchedulerOutput
from moonlet.scheduler.prefill import PrefillPlanner
from moonlet.scheduler.sequence import Sequence
from moonlet.scheduler.speculation import DraftPlanner
from moonlet.scheduler.states import StatePlanner
from moonlet.scheduler.tenants import TenantQueue


@dataclass(frozen=True)
class Limits:
    pages: int
    page_size: int
    sequences: int  # The most that run at once.
    tokens: int  # The most in a step.
    encoder_cost: int  # The most in a step, though one media item always gets through.
    prefix_caching: bool = True
    pp_size: int = 1  # The sequences decode in this many groups, which keeps every stage of a pipeline busy.
    layout: CacheLayout = PLAIN


class Scheduler:
    """Each step decodes first, and shares the rest of its budget equally among the tenants that have prompts.

    A sequence must fit in the cache by itself. Some sequence can then always advance, so every request ends.
    """

    def __init__(
        self,
        limits: Limits,
        transfers: PageTransfers | None = None,
        draft_planner: DraftPlanner | None = None,
        copies: StateCopies | None = None,
    ) -> None:
        self.limits = limits
        self.cache = CacheManager(
            limits.pages, limits.page_size, limits.prefix_caching, transfers, limits.layout, copies
        )
        self.draft_planner = draft_planner
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.recomputed_tokens = 0  # Their pages were cached, but no state or window to resume from.
        self._states = StatePlanner(self.cache) if limits.layout.state_pages else None
        self._ending: dict[int, Sequence] = {}  # These are removed, but their states are saved once their steps end.
        self._queues: dict[str, TenantQueue] = {}
        self._loading: list[Sequence] = []  # These are running, but wait for pages from a slower tier.
        self._free_rows = list(reversed(range(limits.sequences)))
        self._clock = itertools.count(1)

    @property
    def num_waiting(self) -> int:
        return len(self.sequences) - len(self.running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._clock)
        self.sequences[sequence.id] = sequence
        self._enqueue(sequence)

    def remove(self, sequence_id: int, failed: bool = False) -> None:
        """Forgets a sequence that has ended or been cancelled. It does nothing if the sequence is not here."""
        sequence = self.sequences.pop(sequence_id, None)
        if sequence is None:
            return
        sequence.finished = True
        queue = self._queues[sequence.tenant]
        if sequence.allocation:
            self._stop_running(sequence)
            if failed:
                self._free(sequence)
            elif self._states and sequence.num_steps_in_flight:
                self._ending[sequence_id] = sequence
            else:
                self._end(sequence)
        else:
            queue.waiting.remove(sequence)
        if not queue.waiting and not queue.running:
            del self._queues[sequence.tenant]
        if self.draft_planner:
            self.draft_planner.forget(sequence_id)

    def set_allowed_tokens(self, sequence_id: int, paused: bool, forced_tokens: abc.Sequence[int] = ()) -> None:
        """Records what a sequence's grammar has said about its next tokens."""
        if sequence := self.sequences.get(sequence_id):
            sequence.paused = paused
            sequence.forced_tokens = forced_tokens

    def preempt_all(self) -> None:
        """Has every running sequence computed again. No step may be under way."""
        for sequence in self.running.copy():
            self._stop_running(sequence)
            self._free(sequence)
            self._enqueue(sequence)

    def add_embedding(self, sequence_id: int) -> None:
        """Records that a sequence whose inputs are embeddings has been given one more."""
        self.sequences[sequence_id].num_tokens += 1

    def schedule(self) -> SchedulerOutput:
        """Plans the next step. Earlier steps may still be under way, as long as steps run in order."""
        created_at = time.perf_counter()
        if self._states:
            self._states.save_due()
        if self._loading:
            self._start_loaded()
        self._extend_running()
        if len(self._queues) > 1:
            self._admit_by_preemption()

        decoding = []
        has_prompts = bool(self.num_waiting)
        for sequence in self.running:
            if sequence.paused:
                continue
            if sequence.num_computed_tokens < sequence.prefill_stop:
                has_prompts = True
            elif sequence.num_computed_tokens == sequence.num_tokens - 1:
                decoding.append(sequence)
        group_size = -(-len(self.running) // self.limits.pp_size)
        del decoding[min(group_size, self.limits.tokens) :]

        drafts: dict[int, list[int]] = {}
        if self.draft_planner and decoding and not has_prompts:
            drafts = self.draft_planner.propose(decoding, len(self.running), group_size)
        spare_tokens = self.limits.tokens - len(decoding)
        num_draft_tokens = 0
        chunks = []
        for sequence in decoding:
            draft: abc.Sequence[int] = ()
            if drafts and drafts.get(sequence.id):
                draft = self._fit_draft(sequence, drafts[sequence.id][: spare_tokens - num_draft_tokens])
                num_draft_tokens += len(draft)
            chunks.append(self._make_chunk(sequence, sequence.num_tokens, draft))
        if has_prompts:
            planner = PrefillPlanner(
                self._admit,
                self._waits_for_older,
                self._awaits_snapshot,
                self._max_stop,
                self.limits.tokens,
                len(self._free_rows),
            )
            stops = planner.plan(self._queues.values(), StepBudget(spare_tokens, self.limits.encoder_cost))
            chunks += [self._make_chunk(sequence, stop) for sequence, stop in stops.items()]
        return SchedulerOutput(chunks, num_draft_tokens, created_at)

    def add_placeholders(self, output: SchedulerOutput, sampled_ids: abc.Container[int]) -> None:
        """Records that the device is sampling these sequences, so their next step can be planned before `update`."""
        for chunk in output.chunks:
            sequence = self.sequences.get(chunk.sequence_id)
            # A sequence that may be about to reach its last token waits for `update`.
            if sequence and sequence.id in sampled_ids and sequence.num_tokens + chunk.num_logits < sequence.max_length:
                sequence.num_placeholders = chunk.num_logits
                sequence.num_tokens += chunk.num_logits

    def update(self, output: SchedulerOutput, result: ModelOutput) -> dict[int, list[int]]:
        """Applies the result of the oldest step under way. This is the only code that adds tokens to a sequence.

        It returns the new tokens of each sequence, up to any stop token. Sequences that end or fail are removed.
        """
        if self._states:
            self._states.save_due()
        new_tokens = {}
        for chunk in output.chunks:
            sequence = self.sequences.get(chunk.sequence_id) or self._ending.get(chunk.sequence_id)
            if sequence is None:
                continue
            if not result.partial:
                sequence.num_steps_in_flight -= 1
            if sequence.finished:
                self._update_ending(sequence, chunk, result)
                continue
            if chunk.num_logits and sequence.num_placeholders:
                sequence.num_tokens -= sequence.num_placeholders
                sequence.num_placeholders = 0
            if tokens := result.tokens.get(sequence.id):
                new_tokens[sequence.id] = self._append(sequence, tokens)
            if sequence.finished:
                result.errors.pop(sequence.id, None)  # It came from a row after the sequence's end.
            elif sequence.id in result.errors:
                self.remove(sequence.id, failed=True)
            if result.num_rejected and sequence.allocation and not self._take_back_rejected(sequence, result):
                self._preempt(sequence)
            if sequence.allocation:  # Otherwise it has failed or been preempted, and has lost what was computed.
                num_final = sequence.num_tokens - 1 if chunk.num_logits else chunk.stop
                self.cache.commit(sequence.allocation, num_final, flush=chunk.start < sequence.prefill_stop)
            if sequence.finished:
                self.remove(sequence.id)
        if self.draft_planner:
            self.draft_planner.observe(output, result)
        return new_tokens

    def _take_back_rejected(self, sequence: Sequence, result: ModelOutput) -> bool:
        """Returns False if the rejected rows have changed a state, which then has to be computed again."""
        num_rejected = result.num_rejected.get(sequence.id, 0)
        if not num_rejected:
            return True
        sequence.num_computed_tokens -= num_rejected
        # If a later step has the sequence, the device has left the rejected rows out of its replay.
        has_later_step = sequence.num_steps_in_flight > (1 if result.partial else 0)
        return self._states is None or has_later_step or self._states.take_back(sequence, num_rejected)

    def _update_ending(self, sequence: Sequence, chunk: Chunk, result: ModelOutput) -> None:
        assert sequence.allocation
        if sequence.id in result.errors or not self._take_back_rejected(sequence, result):
            self._free(self._ending.pop(sequence.id))
            return
        self.cache.commit(sequence.allocation, min(chunk.stop, len(sequence.tokens) - 1))
        if not sequence.num_steps_in_flight:
            self._end(self._ending.pop(sequence.id))

    def _append(self, sequence: Sequence, tokens: list[int]) -> list[int]:
        sequence.forced_tokens = ()
        num_before = sequence.num_tokens
        for token in tokens:
            sequence.tokens.append(token)
            sequence.num_tokens += 1
            if token in sequence.stop_tokens or sequence.num_tokens >= sequence.max_length:
                sequence.finished = True
                return tokens[: sequence.num_tokens - num_before]
        return tokens

    def _make_chunk(self, sequence: Sequence, stop: int, draft: abc.Sequence[int] = ()) -> Chunk:
        allocation = sequence.allocation
        assert allocation
        start = sequence.num_computed_tokens
        known = sequence.tokens
        tokens = [LAST_SAMPLED, *draft] if sequence.num_placeholders else [*known[start:stop], *draft]
        num_logits = 1 + len(draft) if stop == sequence.num_tokens else 0
        next_token = known[stop] if stop < len(known) else None
        first_new_page, new_pages, new_window_pages = allocation.take_unsent() if allocation.has_unsent else (0, (), ())
        num_replayed, num_tentative = self._states.plan_chunk(sequence, stop, len(draft)) if self._states else (0, 0)

        stop += len(draft)
        sequence.num_computed_tokens = stop
        sequence.num_steps_in_flight += 1
        sequence.scheduled_at = sequence.scheduled_at or time.monotonic()
        return Chunk(
            sequence.id,
            start,
            stop,
            num_logits,
            tokens,
            next_token,
            sequence.row,
            first_new_page,
            new_pages,
            new_window_pages,
            num_replayed,
            num_tentative,
        )

    def _max_stop(self, sequence: Sequence, wanted_stop: int) -> int:
        """Layers with a window get their pages for a prompt chunk by chunk.

        A chunk leaves the other sequences their next pages, or they would preempt it while it is still under way.
        """
        assert sequence.allocation
        stop = self._states.max_stop(sequence) if self._states else sequence.num_tokens
        self.cache.extend_toward(sequence.allocation, min(stop, wanted_stop), spare_columns=len(self.running) - 1)
        return min(stop, sequence.allocation.capacity)

    def _fit_draft(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """Cuts a draft to the pages that can be had, since no sequence is preempted for draft tokens."""
        assert sequence.allocation
        self.cache.extend(sequence.allocation, sequence.num_tokens + len(draft))
        return draft[: sequence.allocation.capacity - sequence.num_tokens]

    def _admit(self, sequence: Sequence) -> bool:
        """Claims pages for the whole prompt at once, so that half-computed prompts never starve each other."""
        if not self._free_rows or sequence.num_steps_in_flight:
            return False
        slot = self._free_rows[-1]
        sequence.allocation = self.cache.allocate(
            sequence.page_keys, sequence.num_tokens, sequence.max_reused_tokens, slot, sequence.branch_points
        )
        if sequence.allocation is None:
            return False
        sequence.row = self._free_rows.pop()
        sequence.prefill_stop = sequence.num_tokens
        sequence.admission = next(self._clock)
        self._queues[sequence.tenant].start(sequence)
        self.running.append(sequence)
        self._count_hits(sequence)
        if sequence.allocation.loading:
            self._loading.append(sequence)
        return True

    def _waits_for_older(self, sequence: Sequence) -> bool:
        """Whether a sequence that does not fit would lack pages even if all that have passed it had ended."""
        sequence.first_refusal = sequence.first_refusal or next(self._clock)
        needed = self.cache.pages_to_claim(sequence.page_keys, sequence.num_tokens, sequence.max_reused_tokens)
        passed = [each.allocation for each in self.running if each.admission > sequence.first_refusal]
        return needed > self.cache.pool.available + sum(each.num_pages for each in passed if each)

    def _awaits_snapshot(self, sequence: Sequence) -> bool:
        return self._states is not None and self._states.awaits_snapshot(sequence, self.running)

    def _count_hits(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        assert allocation
        sequence.num_computed_tokens = allocation.num_hit_tokens
        if not allocation.loading:
            self.recomputed_tokens += allocation.num_matched_tokens - allocation.num_hit_tokens
        if not sequence.scheduled_at:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            sequence.loaded_tokens = allocation.loaded_tokens

    def _start_loaded(self) -> None:
        for sequence in list(self._loading):
            assert sequence.allocation
            if sequence.allocation.loading:
                continue
            if self.cache.finish_loading(sequence.allocation):
                self._loading.remove(sequence)
                self._count_hits(sequence)
            else:
                self._preempt(sequence)

    def _admit_by_preemption(self) -> None:
        """Lets each tenant's next sequence take the place of one from a tenant that has more than its share."""
        queues = self._queues.values()
        for queue in tenants.in_turn(queues):
            # A sequence that was itself preempted displaces no other, so two tenants cannot trade places for ever.
            if not queue.waiting or queue.waiting[0].preempted:
                continue
            sequence = queue.waiting[0]
            needed = self.cache.pages_to_claim(sequence.page_keys, sequence.num_tokens, sequence.max_reused_tokens)
            victims = tenants.victims_to_admit(queues, queue, needed, bool(self._free_rows), self.cache.pool)
            for victim in victims:
                self._preempt(victim)
            if victims:
                self._admit(sequence)

    def _extend_running(self) -> None:
        """Gives every running sequence room for its known tokens, and preempts sequences if pages run out."""
        for sequence in self.running.copy():
            while sequence.allocation and sequence.num_tokens > sequence.allocation.capacity:
                # Only a prompt with windows can lack more than this.
                needed = min(sequence.num_tokens, sequence.num_computed_tokens + WINDOW_HEADROOM)
                if self.cache.extend(sequence.allocation, needed) or self._pages_come_back(sequence):
                    break
                self._preempt(tenants.victim_when_out_of_pages(self._queues.values()))

    def _pages_come_back(self, sequence: Sequence) -> bool:
        """Whether the steps under way will free pages of this prompt, so that it can wait for those."""
        return sequence.num_computed_tokens < sequence.prefill_stop and sequence.num_steps_in_flight > 0

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._free(sequence)
        self._enqueue(sequence)
        sequence.preempted = True
        self.preemptions += 1

    def _enqueue(self, sequence: Sequence) -> None:
        match = self.cache.match(sequence.page_keys, sequence.max_reused_tokens)
        sequence.num_uncached_tokens = sequence.num_tokens - match.position
        self._queues.setdefault(sequence.tenant, TenantQueue()).enqueue(sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._states and sequence.may_be_continued:
            self._states.save_end(sequence)
        self._free(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._queues[sequence.tenant].running.remove(sequence)
        if sequence in self._loading:
            self._loading.remove(sequence)

    def _free(self, sequence: Sequence) -> None:
        assert sequence.allocation
        self.cache.free(sequence.allocation)
        self._free_rows.append(sequence.row)
        sequence.allocation = None
        sequence.num_computed_tokens = 0
        sequence.num_tentative = 0
