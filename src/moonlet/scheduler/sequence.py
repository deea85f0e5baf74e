"""A reply as the scheduler sees it: a count of tokens known and a count computed."""

import hashlib
from array import array
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple


class MediaSpan(NamedTuple):
    start: int
    stop: int
    digest: bytes
    cost: int  # of encoding its item; 0 for an item's later spans


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: MutableSequence[int]  # the prompt, then the reply so far. Nothing else in the core holds them
    media: list[MediaSpan] = field(default_factory=list)
    salt: str = ""  # only sequences with the same salt share pages
    reusable: int | None = None  # at most this many tokens may come from the prefix cache
    lookahead: int = 0  # what is cached for a token also depends on so many after it
    priority: int = 0  # lower goes first

    computed: int = 0  # tokens whose keys and values are in `pages`, or will be once the scheduled steps have run
    sampling: bool = False  # a scheduled step is to draw its next token
    drafts: list[int] = field(default_factory=list)  # guesses at the next tokens, which its next step also computes
    held: bool = False  # its next token cannot be drawn yet
    ended: bool = False
    pages: list[int] = field(default_factory=list)  # none unless it is running
    row: int = -1  # of the page table
    listed: int = 0  # pages that chunks have carried there
    cached: int | None = None  # prompt tokens that the prefix cache supplied at first admission
    fetched: dict[str, int] = field(default_factory=dict)  # of those, so many came from each slower tier
    page_keys: list[bytes] = field(default_factory=list)

    def append(self, token: int) -> None:
        """Record that a token has been drawn. A stand-in will do, until the chunk that computes it is complete."""
        self.tokens.append(token)
        self.sampling = False

    def rewind(self) -> None:
        """Record that no more tokens are drawn from its last step. The next starts at the last token."""
        self.computed, self.sampling, self.drafts = min(self.computed, len(self.tokens) - 1), False, []

    def media_in(self, start: int, stop: int) -> Iterator[MediaSpan]:
        return (span for span in self.media if span.start < stop and span.stop > start)

    def page_key(self, page: int, page_size: int) -> bytes:
        """A digest of everything that determines a full page's contents.

        Placeholder tokens look alike for every picture, so media count by their own digests.
        """
        while len(self.page_keys) <= page:
            start = len(self.page_keys) * page_size
            key = hashlib.sha256(self.page_keys[-1] if start else hashlib.sha256(ascii(self.salt).encode()).digest())
            key.update(array("q", self.tokens[start : start + page_size + self.lookahead]))
            for span in self.media_in(start, start + page_size):
                key.update(array("q", (span.start, span.stop)).tobytes() + span.digest)
            self.page_keys.append(key.digest())
        return self.page_keys[page]
