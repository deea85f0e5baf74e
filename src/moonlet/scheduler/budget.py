"""How much work a step, or one share of it, can still take."""

from dataclasses import dataclass

from moonlet.scheduler.sequence import Sequence


@dataclass(slots=True)
class StepBudget:
    tokens: int
    encoder_cost: int
    has_encoded: bool = False  # The first media item always gets through, or a large one would never run.

    def split_off(self, parts: int) -> "StepBudget":
        """Removes one of so many equal parts, rounded up, and returns it."""
        part = StepBudget(-(-self.tokens // parts), self.encoder_cost // parts)
        self.tokens -= part.tokens
        self.encoder_cost -= part.encoder_cost
        return part

    def give_back(self, part: "StepBudget") -> None:
        self.tokens += part.tokens
        self.encoder_cost += part.encoder_cost

    def spend(self, sequence: Sequence, start: int, limit: int) -> int:
        """Pays for as many of the sequence's tokens in [start, limit) as it can, and returns where they stop.

        An image whose tokens see each other is taken whole or not at all. One at the start may overdraw the budget.
        """
        stop = min(limit, start + self.tokens)
        for span in sequence.media:
            if span.bidirectional and span.start < stop < span.stop and start < stop:
                is_first = span.start <= sequence.num_computed_tokens
                stop = span.stop if is_first and span.stop <= limit else max(start, span.start)
        for span in sequence.media:
            if not (span.cost and start <= span.start < stop):
                continue
            if self.has_encoded and span.cost > self.encoder_cost:
                stop = span.start
                break
            self.encoder_cost -= span.cost
            self.has_encoded = True
        self.tokens = max(0, self.tokens - (stop - start))
        return stop
