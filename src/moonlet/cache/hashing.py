"""The keys of the prefix cache. A key stands for a full page's tokens together with everything before them."""

import hashlib
import json
import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class MediaSpan(NamedTuple):
    """The placeholder tokens [start, stop), which an encoder's output fills."""

    start: int
    stop: int
    digest: bytes
    cost: int  # The cost of encoding the span's item. It is 0 for an item's later spans.
    bidirectional: bool = False  # Its tokens see each other, so no chunk may end inside it.


class PageKeys(Protocol):
    @property
    def max_pages(self) -> int:
        """Pages from this one on have no key, so they are never shared."""

    def key(self, page: int) -> bytes: ...

    def key_of_tokens(self, count: int) -> bytes:
        """Returns a key for exactly the first `count` tokens. It is no page's key."""


def cache_namespace(tenant: str, salt: str) -> bytes:
    """Requests share cached data only within one namespace. JSON keeps ("a", "bc") apart from ("ab", "c")."""
    return hashlib.sha256(json.dumps([tenant, salt]).encode()).digest()


class TokenPageKeys:
    """Hashes the pages of a growing list of tokens, each one once and only when it is asked for."""

    max_pages = sys.maxsize

    def __init__(
        self,
        tokens: Sequence[int],
        page_size: int,
        namespace: bytes = b"",
        media: Sequence[MediaSpan] = (),
        lookahead: int = 0,
    ) -> None:
        """With a `lookahead`, what is cached for a token also depends on that many tokens after it."""
        self._tokens = tokens
        self._page_size = page_size
        self._namespace = namespace
        self._media = media
        self._lookahead = lookahead
        self._keys: list[bytes] = []

    def key(self, page: int) -> bytes:
        while len(self._keys) <= page:
            self._keys.append(self._hash_next_page())
        return self._keys[page]

    def key_of_tokens(self, count: int) -> bytes:
        """No token after them counts, so a draft model's last entry may be for another. That can only spoil a draft."""
        page = max(0, count - 1) // self._page_size
        digest = self._hash(self.key(page - 1) if page else self._namespace, page * self._page_size, count, lookahead=0)
        return hashlib.sha256(digest).digest()

    def copy_from(self, other: "TokenPageKeys", num_shared_tokens: int) -> None:
        """Takes over the keys of a sequence that starts with the same tokens, to save hashing them again."""
        self._keys = other._keys[: (num_shared_tokens - self._lookahead) // self._page_size]

    def _hash_next_page(self) -> bytes:
        start = len(self._keys) * self._page_size
        previous = self._keys[-1] if self._keys else self._namespace
        return self._hash(previous, start, start + self._page_size, self._lookahead)

    def _hash(self, previous: bytes, start: int, stop: int, lookahead: int) -> bytes:
        digest = hashlib.sha256(previous)
        digest.update(array("q", self._tokens[start : stop + lookahead]))
        # Placeholder tokens are the same for every picture, so media count by their own digests.
        for span in self._media:
            if span.start < stop and span.stop > start:
                digest.update(array("q", (span.start, span.stop)))
                digest.update(span.digest)
        return digest.digest()


class GivenPageKeys:
    """The keys of a sequence whose inputs are embeddings. Whoever makes those knows what they depend on."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._keys = keys
        self.max_pages = len(keys)

    def key(self, page: int) -> bytes:
        return self._keys[page]

    def key_of_tokens(self, count: int) -> bytes:
        raise ValueError("Only whole pages of these inputs have keys.")
