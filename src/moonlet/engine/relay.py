"""Lets several fronts share one core. Each front numbers its own sequences, and gets the outputs of those alone."""

import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from moonlet.common.errors import EngineError
from moonlet.engine.guide_watch import GuideWatch
from moonlet.engine.messages import (
    Abort,
    AddPoolingRequest,
    AddRequest,
    AddSpeechText,
    Call,
    Command,
    CoreInfo,
    EngineCoreOutputs,
    Front,
    SetAllowedTokens,
)
from moonlet.engine.operations import RemoveAdapter
from moonlet.engine.outputs import OutputProcessor

# The fields of `EngineCoreOutputs` that are dictionaries by sequence id.
_FIELDS_BY_ID = ("tokens", "logprobs", "prefilled", "sounds", "pooled", "failures", "routed_experts", "engines")


class _Route(NamedTuple):
    client: "RelayClient"
    id: int  # what that client's front calls the sequence
    has_guide: bool


class Relay(OutputProcessor):
    """The front of the process that has the core. It has no completions of its own, but it makes all the `Call`s."""

    def __init__(self) -> None:
        super().__init__()
        self.routes: dict[int, _Route] = {}  # by the core's id
        self.clients: set[RelayClient] = set()
        self.guides = GuideWatch(lambda command: self.send(command))

    def assign_engine(self, ids: Iterable[int], engine: int) -> None:
        self.deliver(EngineCoreOutputs(engines=dict.fromkeys(ids, engine)))

    def deliver(self, outputs: EngineCoreOutputs) -> None:
        self.stats = outputs.stats or self.stats
        parts = self._split(outputs)
        for id in outputs.tokens:
            route = self.routes.get(id)
            if route and route.has_guide:
                self.guides.expect(id)
        for route in filter(None, map(self.routes.get, outputs.ended)):
            route.client.forget(route.id)
        for client, part in parts.items():
            part.weight_version = self.weight_version
            client.pass_on(part)
        # A pause is answered only now, so that its last tokens carry the version that they were made with.
        self.calls.settle(outputs.replies)

    def stop(self, reason: EngineError) -> None:
        super().stop(reason)
        self.guides.close()
        for client in self.clients.copy():
            client.pass_on(self.stopped or reason)

    def _split(self, outputs: EngineCoreOutputs) -> dict["RelayClient", EngineCoreOutputs]:
        parts = defaultdict[RelayClient, EngineCoreOutputs](EngineCoreOutputs)
        for name in _FIELDS_BY_ID:
            for id, value in getattr(outputs, name).items():
                route = self.routes.get(id)
                if route:
                    getattr(parts[route.client], name)[route.id] = value
        for route in filter(None, map(self.routes.get, outputs.preferred)):
            parts[route.client].preferred.add(route.id)
        for route in filter(None, map(self.routes.get, outputs.aborted)):
            parts[route.client].aborted.append(route.id)
        return parts


class Loans:
    """Keeps objects alive for a front in another process, because the cores drop an adapter that nothing refers to."""

    def __init__(self) -> None:
        self.objects: dict[int, object] = {}
        self._ids = itertools.count()

    def lend(self, value: object) -> int:
        """Returns the loan's id. The front ends the loan by sending a `RemoveAdapter` with that id."""
        id = next(self._ids)
        self.objects[id] = value
        return id


class RelayClient:
    """The `CoreClient` of one front. Its outputs have a thread of their own, so a slow front holds up no other."""

    def __init__(self, relay: Relay, info: CoreInfo, front: Front, loans: Loans) -> None:
        self.info = info
        self._relay = relay
        self._loans = loans
        self._core_ids: dict[int, int] = {}  # by the front's id
        self._outbox = queue.SimpleQueue[EngineCoreOutputs | EngineError | None]()
        threading.Thread(target=self._deliver_all, args=(front,), name="moonlet-relay", daemon=True).start()
        relay.clients.add(self)
        if relay.stopped:
            self.pass_on(relay.stopped)

    def send(self, command: Command) -> None:
        match command:
            case AddRequest() | AddPoolingRequest():
                core_ids = self._relay.new_ids(len(command.ids))
                has_guide = isinstance(command, AddRequest) and any(each is not None for each in command.allowed)
                for id, core_id in zip(command.ids, core_ids, strict=True):
                    self._core_ids[id] = core_id
                    self._relay.routes[core_id] = _Route(self, id, has_guide)
                self._relay.send(replace(command, ids=core_ids))
            case SetAllowedTokens():
                if (running_id := self._core_ids.get(command.id)) is not None:
                    self._relay.guides.answer(replace(command, id=running_id))
            case AddSpeechText():
                if (running_id := self._core_ids.get(command.id)) is not None:
                    self._relay.send(replace(command, id=running_id))
            case Abort(ids):
                forgotten = [self.forget(id) for id in ids]
                self._relay.send(Abort([core_id for core_id in forgotten if core_id is not None]))
            case Call(operation=RemoveAdapter(loan)):
                self._loans.objects.pop(loan, None)
            case _:
                raise EngineError(f"Only the process that has the core may send a {type(command).__name__}.")

    def abort(self, reason: str) -> None:
        self.close()

    def close(self) -> None:
        """Ends this front's sequences and loans. The core goes on for the other fronts."""
        self._relay.clients.discard(self)
        self.send(Abort(list(self._core_ids)))
        self._loans.objects.clear()
        self._outbox.put(None)

    def forget(self, id: int) -> int | None:
        """Returns the core's id for one of the front's sequences, unless that was forgotten before."""
        core_id = self._core_ids.pop(id, None)
        if core_id is not None:
            del self._relay.routes[core_id]
            self._relay.guides.forget(core_id)
        return core_id

    def pass_on(self, message: EngineCoreOutputs | EngineError) -> None:
        self._outbox.put(message)

    def _deliver_all(self, front: Front) -> None:
        while (message := self._outbox.get()) is not None:
            if isinstance(message, EngineError):
                front.stop(message)
            else:
                front.deliver(message)
