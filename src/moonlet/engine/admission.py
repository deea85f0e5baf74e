"""Holds requests back from the scheduler while the core is paused, or while their adapter can have no slot."""

from collections.abc import Iterable, Iterator, Set

from moonlet.engine.messages import AddRequest


class Admission:
    def __init__(self, num_slots: int) -> None:
        self.paused = False
        self._num_slots = num_slots
        self._held: list[AddRequest] = []

    @property
    def held_ids(self) -> list[int]:
        return [id for command in self._held for id in command.ids]

    @property
    def held_adapters(self) -> set[int]:
        return {command.request.adapter.id for command in self._held if command.request.adapter}

    @property
    def has_requests(self) -> bool:
        return bool(self._held)

    def holds(self, command: AddRequest) -> bool:
        """Returns whether the request has been taken, to come out of `release` later."""
        is_held = self.paused or command.request.adapter is not None
        if is_held:
            self._held.append(command)
        return is_held

    def remove(self, ids: Iterable[int]) -> None:
        """The front ends all completions of a request together, if none has started."""
        if self._held:
            removed = set(ids)
            self._held = [command for command in self._held if removed.isdisjoint(command.ids)]

    def release(self, adapters_in_use: Set[int]) -> Iterator[AddRequest]:
        """Once a request waits for a slot, later ones with any adapter wait behind it, so that a slot comes free."""
        if self.paused:
            return
        in_use = set(adapters_in_use)
        waiting: list[AddRequest] = []
        for command in self._held:
            adapter = command.request.adapter
            if adapter and (waiting or len(in_use | {adapter.id}) > self._num_slots):
                waiting.append(command)
                continue
            if adapter:
                in_use.add(adapter.id)
            yield command
        self._held = waiting
