"""A session's conversation. The client gets an event for every change to it."""

from collections.abc import Iterable

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.items import ConversationItem, oldest_turns
from moonlet.entrypoints.api.realtime.outbox import SendEvent

MAX_BYTES = 128 * 2**20  # 46 minutes of a user's speech
MAX_ITEMS = 4096
_DROPPED_SHARE = 0.25  # of the turns, when it is full


class RealtimeConversation:
    def __init__(self, send: SendEvent) -> None:
        self._send = send
        self.items: list[ConversationItem] = []
        self._sizes: dict[str, int] = {}  # bytes, by the item's id

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def __contains__(self, item: ConversationItem) -> bool:
        """A client may reuse the id of a deleted item, so the id alone does not tell."""
        return self.has(item.id) and self.find(item.id) is item

    def has(self, item_id: str) -> bool:
        return item_id in self._sizes

    def find(self, item_id: str, field: str = "item_id", code: str = "invalid_item_id") -> ConversationItem:
        """If there is no such item, the error has this `field` and `code`."""
        return self.items[self._index(item_id, field, code)]

    def make_room(self, item: ConversationItem) -> None:
        """Delete the oldest turns until the item can be added, or raise if it never can."""
        if self.has(item.id):
            raise RequestError("the conversation already has an item with this id", "item.id")
        while self.size + item.size > MAX_BYTES or len(self.items) >= MAX_ITEMS:
            oldest = oldest_turns([*self.items, item], _DROPPED_SHARE)
            if item.size > MAX_BYTES or not oldest:
                raise RequestError(f"a conversation holds at most {MAX_ITEMS} items and {MAX_BYTES >> 20} MiB", "item")
            self.delete(oldest)

    def add(self, item: ConversationItem, previous_item_id: str | None = None) -> None:
        if previous_item_id is None:
            index = len(self.items)
        elif previous_item_id == "root":
            index = 0
        else:
            index = self._index(previous_item_id, "previous_item_id") + 1
        self.items.insert(index, item)
        self._announce("conversation.item.added", item)

    def mark_done(self, item: ConversationItem) -> None:
        if item in self:  # it may have been deleted while it was being written
            self._announce("conversation.item.done", item)

    def delete(self, items: Iterable[ConversationItem]) -> None:
        for item in items:
            if item in self:
                del self.items[self._index(item.id)]
                del self._sizes[item.id]
                self._send("conversation.item.deleted", item_id=item.id)

    def _index(self, item_id: str, field: str = "item_id", code: str = "invalid_item_id") -> int:
        if not self.has(item_id):
            raise ApiError(400, f"The conversation has no item {item_id[:80]!r}.", field, code)
        return next(index for index, item in enumerate(self.items) if item.id == item_id)

    def _announce(self, event_type: str, item: ConversationItem) -> None:
        self._sizes[item.id] = item.size
        index = self._index(item.id)
        previous_item_id = self.items[index - 1].id if index else None
        self._send(event_type, previous_item_id=previous_item_id, item=item.to_json())
