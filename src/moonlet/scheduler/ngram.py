"""Prompt lookup: if the last few tokens have come before, what followed them then is the draft."""

import math
from array import array
from collections import abc
from dataclasses import dataclass, field

from moonlet.config.speculative import Speculation
from moonlet.scheduler.proposer import AcceptanceRates, Outcomes
from moonlet.scheduler.sequence import Sequence

# The probability that a match goes on, if it has 1, 2 to 3, 4 to 7, 8 to 15, or more tokens.
_PRIORS = 0.2, 0.4, 0.6, 0.8, 0.9


@dataclass
class _Match:
    num_seen: int  # The sequence had this many tokens when the match was last brought up to date.
    length: int = 0
    source: int = 0  # The index of the token that followed the earlier occurrence.
    by_length: AcceptanceRates = field(default_factory=lambda: AcceptanceRates(_PRIORS))


class NgramProposer:
    """Checking a match against the token that comes costs nothing, so it learns even while it drafts nothing."""

    def __init__(self, speculation: Speculation) -> None:
        self._max_tokens = speculation.tokens
        self._min_length, self._max_length = speculation.lookup
        self._matches: dict[int, _Match] = {}

    def probabilities(self, sequence: Sequence) -> abc.Sequence[float]:
        match = self._updated_match(sequence)
        if not match.length:
            return ()
        # The match must also hold through the tokens that are still being sampled.
        skipped = sequence.num_placeholders
        lengths = range(match.length, match.length + skipped + self._max_tokens)
        rates = [match.by_length.rates[_length_class(length)] for length in lengths]
        return [math.prod(rates[: skipped + 1]), *rates[skipped + 1 :]]

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        source = self._matches[sequence.id].source
        # A draft that runs into the end of the sequence wraps around, because the text is repeating itself.
        period = len(sequence.tokens) - source
        offsets = range(sequence.num_placeholders, sequence.num_placeholders + count)
        return [sequence.tokens[source + offset % period] for offset in offsets]

    def observe(self, outcomes: Outcomes) -> None:
        pass

    def forget(self, sequence_id: int) -> None:
        self._matches.pop(sequence_id, None)

    def _updated_match(self, sequence: Sequence) -> _Match:
        tokens = sequence.tokens
        match = self._matches.get(sequence.id)
        if match is None:
            match = self._matches[sequence.id] = _Match(len(tokens))
        for token in tokens[match.num_seen :]:
            if not match.length:
                break
            goes_on = token == tokens[match.source]
            match.by_length.record(_length_class(match.length), goes_on)
            match.length = match.length + 1 if goes_on else 0
            match.source += 1
        match.num_seen = len(tokens)
        if not match.length:
            match.length, match.source = longest_match(tokens, self._min_length, self._max_length)
        return match


def longest_match(tokens: abc.Sequence[int], min_length: int, max_length: int) -> tuple[int, int]:
    """Finds the longest end of `tokens` that also stands earlier, at its latest place.

    It returns the length and the index after that place, or zeros. One search backwards through the bytes takes far
    less time than attending to those tokens does, and needs no index.
    """
    width = array("i").itemsize
    data = array("i", tokens).tobytes()
    best = 0, 0
    wanted = min_length
    end = len(data) - width
    while wanted <= min(max_length, len(tokens)):
        offset = data.rfind(data[-wanted * width :], 0, end)
        if offset < 0:
            break
        end = offset + wanted * width - 1
        if offset % width:  # The bytes match in the middle of a token.
            continue
        source = offset // width + wanted
        length = wanted
        while length < min(max_length, source) and tokens[source - length - 1] == tokens[-length - 1]:
            length += 1
        best = length, source
        wanted = length + 1
    return best


def _length_class(length: int) -> int:
    return min(length.bit_length(), len(_PRIORS)) - 1
