"""A request as the scheduler sees it: a count of tokens known and a count computed."""

import hashlib
from array import array
from collections.abc import Iterator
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
    tokens: list[int]  # the prompt, then the reply so far
    media: list[MediaSpan] = field(default_factory=list)
    salt: str = ""  # only sequences with the same salt share pages
    reusable: int | None = None  # at most this many tokens may come from the prefix cache

    computed: int = 0  # tokens whose keys and values are in `pages`, or will be once the scheduled steps have run
    sampling: bool = False  # a scheduled step is to draw its next token
    pages: list[int] = field(default_factory=list)
    cached: int | None = None  # prompt tokens that the prefix cache supplied at first admission
    _keys: list[bytes] = field(default_factory=list)

    def media_in(self, start: int, stop: int) -> Iterator[MediaSpan]:
        return (span for span in self.media if span.start < stop and span.stop > start)

    def page_key(self, page: int, page_size: int) -> bytes:
        """A digest of everything that determines a full page's contents.

        Placeholder tokens look alike for every picture, so media count by their own digests.
        """
        while len(self._keys) <= page:
            start = len(self._keys) * page_size
            key = hashlib.sha256(self._keys[-1] if self._keys else hashlib.sha256(ascii(self.salt).encode()).digest())
            key.update(array("q", self.tokens[start : start + page_size]))
            for span in self.media_in(start, start + page_size):
                key.update(array("q", (span.start, span.stop)).tobytes() + span.digest)
            self._keys.append(key.digest())
        return self._keys[page]
