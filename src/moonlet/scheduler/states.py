"""Follows the states of recurrent layers through the steps, and decides when they are saved.

A state cannot be wound back. So the rows of a chunk that may have to be taken back are tentative: they give their
logits, but leave the state as it was. The worker keeps their inputs, and replays those that were accepted before the
sequence's next chunk. A slot thus always stands at `num_computed_tokens - num_tentative`.
"""

from collections.abc import Iterable

from moonlet.cache.allocation import Allocation
from moonlet.cache.layout import PROMPT_TAIL
from moonlet.cache.manager import CacheManager
from moonlet.scheduler.sequence import Sequence

MAX_TAILS = 8  # This many prompts of a step may run past a snapshot. The workers have room for their inputs.


class StatePlanner:
    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        self._with_tails: set[Sequence] = set()
        self._due: list[tuple[Sequence, Allocation, int]] = []  # The last step has left their slots at a branch point.

    def save_due(self) -> None:
        """Call it once the last step has been executed, and before the next is planned."""
        for sequence, allocation, position in self._due:
            if sequence.allocation is allocation:
                self._cache.save_state(allocation, position)
        self._due.clear()
        self._with_tails.clear()

    def awaits_snapshot(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Whether a waiting sequence would compute cached pages again, for want of a snapshot that is on its way.

        A chunk that ends at a branch point leaves room in its step, just before that snapshot is there.
        """
        keys = sequence.page_keys
        match = self._cache.match(keys, sequence.max_reused_tokens)
        if match.num_matched_tokens < match.position + self._cache.page_size:
            return False
        return any(
            keys.key_of_tokens(position) == other.page_keys.key_of_tokens(position)
            for other in running
            for position in _coming_snapshots(other)
            if match.position < position <= sequence.max_reused_tokens
        )

    def max_stop(self, sequence: Sequence) -> int:
        """A prompt's chunk ends at the next branch point, unless so little follows that it can all be tentative."""
        point = _next_branch_point(sequence)
        if point is None:
            return sequence.num_tokens
        assert sequence.allocation
        is_last = point == sequence.allocation.branch_points[-1]
        if is_last and sequence.num_tokens - point <= PROMPT_TAIL and len(self._with_tails) < MAX_TAILS:
            self._with_tails.add(sequence)
        return sequence.num_tokens if sequence in self._with_tails else point

    def plan_chunk(self, sequence: Sequence, stop: int, num_drafted: int) -> tuple[int, int]:
        """Returns how many rows are replayed before the sequence's next chunk, and how many of its own are tentative.

        `stop` is where the chunk's known tokens end.
        """
        assert sequence.allocation
        num_replayed = sequence.num_tentative
        point = _next_branch_point(sequence)
        # A grammar that is slow to answer the last token has the whole chunk after that token computed again.
        if num_drafted or (sequence.has_grammar and sequence.num_placeholders):
            sequence.num_tentative = 1 + num_drafted
        elif point is not None and point <= stop:
            sequence.num_tentative = stop - point
            self._due.append((sequence, sequence.allocation, point))
        else:
            sequence.num_tentative = 0
        return num_replayed, sequence.num_tentative

    def take_back(self, sequence: Sequence, num_rejected: int) -> bool:
        """Drops the last rows of the sequence's last chunk. Returns False if the state has already taken them in."""
        sequence.num_tentative -= num_rejected
        return sequence.num_tentative >= 0

    def save_end(self, sequence: Sequence) -> None:
        """Saves the state at the end of a reply, where the next turn will go on. No step may have the sequence."""
        allocation = sequence.allocation
        assert allocation
        in_slot = sequence.num_computed_tokens - sequence.num_tentative
        position = max(in_slot, min(sequence.num_computed_tokens, len(sequence.tokens) - 1))
        last_saved = max([allocation.num_hit_tokens, *allocation.snapshot_positions])
        if last_saved + self._cache.page_size <= position <= len(sequence.tokens):
            self._cache.save_state(allocation, position, position - in_slot)
            self._cache.commit_states(allocation, position)


def _coming_snapshots(sequence: Sequence) -> list[int]:
    """Returns the positions of the sequence's snapshots that others cannot find yet."""
    assert sequence.allocation
    positions = [snapshot.position for snapshot in sequence.allocation.uncommitted_snapshots]
    if sequence.is_prefilling and (point := _next_branch_point(sequence)):
        positions.append(point)
    return positions


def _next_branch_point(sequence: Sequence) -> int | None:
    assert sequence.allocation
    if sequence.num_computed_tokens >= sequence.allocation.branch_points[-1]:
        return None
    return next(point for point in sequence.allocation.branch_points if point > sequence.num_computed_tokens)
