"""What the ops of sparse attention exchange.

Tokens form groups by their place in the sequence, and a group never spans two pages. An indexer keeps one key for each
group. Each token scores those keys, and attends only to the best groups and to the tokens after the last whole one.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class IndexCache:
    """One indexer's part of every page. The three are views of one tensor, and are contiguous within a page.

    Each token's raw key stays after its group is whole, because a rejected draft token can reopen the group.
    """

    keys: Tensor  # [pages, groups, width]: normalized and rotated. That of an unfinished group is undefined.
    cos_sin: Tensor  # [pages, groups, rotary width], at the position of each group's first token
    raw_keys: Tensor  # [pages, tokens, width]

    @classmethod
    def within(cls, pages: Tensor, page_size: int, group_size: int, width: int, rotary_width: int) -> "IndexCache":
        """Each row of `pages` has room for `page_size` times `token_width`."""
        groups = page_size // group_size
        keys_end = groups * width
        raw_end = keys_end + page_size * width
        return cls(
            keys=pages[:, :keys_end].unflatten(1, (groups, width)),
            cos_sin=pages[:, raw_end : raw_end + groups * rotary_width].unflatten(1, (groups, rotary_width)),
            raw_keys=pages[:, keys_end:raw_end].unflatten(1, (page_size, width)),
        )

    @staticmethod
    def token_width(group_size: int, width: int, rotary_width: int) -> int:
        """Returns a token's share of a page, in elements."""
        return width + -(-(width + rotary_width) // group_size)

    @property
    def group_size(self) -> int:
        return self.raw_keys.shape[1] // self.keys.shape[1]


class Selection(NamedTuple):
    """The keys that each token attends to. It is a page table for each token, whose pages are groups. Both are int32.

    A group's number is its first slot in the cache, divided by the size of a group.
    """

    # [tokens, most chosen + 1]: the chosen groups in the sequence's order, and then the unfinished one if there is one.
    # The last of them is repeated to the end of the row.
    groups: Tensor
    lengths: Tensor  # [tokens]: how many keys these hold
