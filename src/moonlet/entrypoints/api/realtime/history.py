"""A line's conversation. Every change to it is told to the client."""

from collections.abc import Iterable

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.items import Item, oldest_turns
from moonlet.entrypoints.api.realtime.outbox import Send

MAX_BYTES, MAX_ITEMS = 128 * 2**20, 4096  # 46 minutes of a user's speech


class History:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.items: list[Item] = []
        self._sizes: dict[str, int] = {}

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def __contains__(self, item: Item) -> bool:
        return self.has(item.id) and self.find(item.id) is item

    def has(self, id: str) -> bool:
        return id in self._sizes

    def find(self, id: str, field: str = "item_id", code: str = "invalid_item_id") -> Item:
        return self.items[self._place(id, field, code)]

    def make_room(self, item: Item) -> None:
        if item.id in self._sizes:
            raise RequestError("the conversation already has an item with this id", "item.id")
        full = RequestError(f"a conversation holds at most {MAX_ITEMS} items and {MAX_BYTES >> 20} MiB", "item")
        while self.size + item.size > MAX_BYTES or len(self.items) >= MAX_ITEMS:
            if item.size > MAX_BYTES or not (oldest := oldest_turns([*self.items, item], 0.25)):
                raise full
            self.delete(oldest)

    def add(self, item: Item, after: str | None = None) -> None:
        """At the end, unless it is to come `after` an item, or after "root"."""
        place = (
            len(self.items) if after is None else 0 if after == "root" else self._place(after, "previous_item_id") + 1
        )
        self.items.insert(place, item)
        self._tell("added", item)

    def done(self, item: Item) -> None:
        if item in self:  # it may have been deleted while it was written
            self._tell("done", item)

    def delete(self, items: Iterable[Item]) -> None:
        for item in items:
            if item in self:
                del self.items[self._place(item.id)], self._sizes[item.id]
                self._send("conversation.item.deleted", item_id=item.id)

    def _place(self, id: str, field: str = "item_id", code: str = "invalid_item_id") -> int:
        if id not in self._sizes:
            raise ApiError(400, f"The conversation has no item {id[:80]!r}.", field, code)
        return next(place for place, item in enumerate(self.items) if item.id == id)

    def _tell(self, what: str, item: Item) -> None:
        self._sizes[item.id] = item.size
        previous = self.items[place - 1].id if (place := self._place(item.id)) else None
        self._send(f"conversation.item.{what}", previous_item_id=previous, item=item.json_object())
