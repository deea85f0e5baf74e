"""Prompt lookup: the last few tokens have come before, and what followed them then is the draft."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from moonlet.config.speculative import Speculation
from moonlet.worker.spec_decode.drafter import Acceptance
from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextChunk, TextSequence

_PRIORS = 0.2, 0.4, 0.6, 0.8, 0.9  # that a match goes on, if it has 1, 2 to 3, 4 to 7, 8 to 15 or more tokens


@dataclass
class _Match:
    known: int  # tokens of the sequence when this was last brought up to date
    length: int = 0
    source: int = 0  # the index of the token that followed
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_PRIORS))


class NgramDrafter:
    """A guess costs nothing to check against the token that comes, so it learns even while it drafts nothing."""

    def __init__(self, speculation: Speculation) -> None:
        self._most, self._lookup = speculation.tokens, speculation.lookup
        self._matches: WeakKeyDictionary[TextSequence, _Match] = WeakKeyDictionary()

    def chances(self, sequence: TextSequence) -> Sequence[float]:
        tokens = sequence.tokens
        match = self._matches.get(sequence) or self._matches.setdefault(sequence, _Match(len(tokens)))
        for token in tokens[match.known :]:
            if match.length:
                match.acceptance.record(_kind(match.length), hit := token == tokens[match.source])
                match.length, match.source = (match.length + 1, match.source + 1) if hit else (0, 0)
        match.known = len(tokens)
        if not match.length:
            match.length, match.source = longest_match(tokens, *self._lookup)
        lengths = range(match.length, match.length + self._most) if match.length else ()
        return [match.acceptance.chances[_kind(length)] for length in lengths]

    def propose(self, chunks: Sequence[TextChunk]) -> None:
        for sequence, *_ in chunks:
            source, width = self._matches[sequence].source, len(sequence.drafts)
            following = [*sequence.tokens[source : source + width]]
            sequence.drafts = (following * width)[:width]  # where they run into the end, the text is repeating itself

    def observe(self, chunks: Sequence[TextChunk], step: Step, accepted: Sequence[tuple[int, int]]) -> None:
        pass


def longest_match(tokens: Sequence[int], least: int, most: int) -> tuple[int, int]:
    """The length of the longest end of `tokens` that also stands earlier, and the index after its latest place there.

    One search backwards through the bytes takes far less than attending to those tokens does, and needs no index.
    """
    width, data = array("i").itemsize, array("i", tokens).tobytes()
    best, wanted, end = (0, 0), least, len(data) - width
    while wanted <= min(most, len(tokens)) and (at := data.rfind(data[-wanted * width :], 0, end)) >= 0:
        end = at + wanted * width - 1
        if at % width == 0:
            length, source = wanted, at // width + wanted
            while length < min(most, source) and tokens[source - length - 1] == tokens[-length - 1]:
                length += 1
            best, wanted = (length, source), length + 1
    return best


def _kind(length: int) -> int:
    return min(length.bit_length(), len(_PRIORS)) - 1
