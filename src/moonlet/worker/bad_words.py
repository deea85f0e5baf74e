"""Compiles `bad_words` into a search over tokens.

A word is ruled out however it is cut into tokens. If only its usual tokens were, a grammar that leads toward the word
would make the model spell it in smaller ones.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

# Tokens up to this many bytes are tried at every place in a word, which bounds the work for a long list. Longer ones
# count only where the tokenizer itself would use them.
_MAX_TRIED_BYTES = 16


@dataclass
class BadWordNode:
    """A state of the search: the output ends with tokens that spell the start of a bad word."""

    children: dict[int, int] = field(default_factory=dict)  # The index of the node that each token leads to.
    endings: list[int] = field(default_factory=list)  # The tokens that would complete a bad word here.


class BadWordCompiler:
    def __init__(self, bytes_of: Callable[[int], bytes], vocabulary: int) -> None:
        self._bytes_of = bytes_of
        self._vocabulary = vocabulary

    def compile(self, words: Iterable[Sequence[int]]) -> list[BadWordNode]:
        """Takes each word as its usual tokens. Returns a node for each start of a word, the empty start first."""
        nodes = [BadWordNode()]
        after_byte: dict[tuple[int, int], int] = {}
        for usual_tokens in {tuple(word) for word in words}:
            pieces = [self._bytes_of(token) for token in usual_tokens]
            word = b"".join(pieces)
            path = [0]  # The node after each number of the word's bytes.
            for byte in word[:-1]:
                path.append(after_byte.setdefault((path[-1], byte), len(nodes)))
                if path[-1] == len(nodes):
                    nodes.append(BadWordNode())

            usual_stops = list(accumulate(map(len, pieces)))
            cuts = set(zip([0, *usual_stops], usual_stops, strict=False))
            for start in range(len(word)):
                cuts.update((start, stop) for stop in range(start + 1, min(start + _MAX_TRIED_BYTES, len(word)) + 1))
            for start, stop in cuts:
                for token in self._tokens_by_bytes.get(word[start:stop], ()):
                    if stop == len(word):
                        nodes[path[start]].endings.append(token)
                    else:
                        nodes[path[start]].children[token] = path[stop]
        return nodes

    @cached_property
    def _tokens_by_bytes(self) -> dict[bytes, list[int]]:
        tokens = defaultdict(list)
        for token in range(self._vocabulary):
            if spelling := self._bytes_of(token):
                tokens[spelling].append(token)
        return dict(tokens)
