"""Makes the front's calls on every engine, and brings an engine that starts again to where the others are."""

from collections.abc import Iterable, Mapping

from moonlet.common.errors import MoonletError
from moonlet.engine.messages import NO_REPLY, Call
from moonlet.engine.operations import (
    AddAdapter,
    ClearCache,
    FinishWeights,
    OffloadWeights,
    Operation,
    Pause,
    PrepareWeights,
    RemoveAdapter,
    RestoreCache,
    RestoreWeights,
    Resume,
)

Replies = dict[int, MoonletError | None]


class BroadcastCalls:
    """The router calls every method with its lock held."""

    def __init__(self) -> None:
        self._awaited: dict[int, set[int]] = {}  # the engines that have yet to answer, by the call's id
        self._errors: Replies = {}  # the first for each of those calls
        self._adapters: dict[int, AddAdapter] = {}
        self._committed: PrepareWeights | None = None
        self._prepared: PrepareWeights | None = None
        self._offloaded: OffloadWeights | None = None
        self._paused = False
        self._has_cache = True

    def begin(self, call: Call, engines: Iterable[int]) -> None:
        if call.id != NO_REPLY:
            self._awaited[call.id] = set(engines)
        match call.operation:
            case AddAdapter(id) as added:
                self._adapters[id] = added
            case RemoveAdapter(id):
                self._adapters.pop(id, None)
            case Pause() | Resume():
                self._paused = isinstance(call.operation, Pause)
            case ClearCache(release=True) | RestoreCache():
                self._has_cache = isinstance(call.operation, RestoreCache)
            case OffloadWeights() as offloaded:
                self._offloaded = offloaded
            case RestoreWeights():
                self._offloaded = None
            case PrepareWeights() as prepared:
                self._prepared = prepared
            case FinishWeights(commit):
                if commit:
                    self._committed = self._prepared
                    self._offloaded = None
                self._prepared = None

    def answer(self, engine: int, replies: Mapping[int, MoonletError | None]) -> Replies:
        """Returns the replies to the calls that all engines have now answered."""
        complete = {}
        for id, error in replies.items():
            if id in self._awaited:
                self._errors[id] = self._errors.get(id) or error
                self._awaited[id].discard(engine)
                if not self._awaited[id]:
                    del self._awaited[id]
                    complete[id] = self._errors.pop(id)
        return complete

    def lose(self, engine: int) -> Replies:
        """An engine that has stopped fails no call, since it catches up before it serves again."""
        return self.answer(engine, dict.fromkeys(self._awaited))

    def to_catch_up(self) -> list[Call]:
        """Returns the calls for an engine that has just loaded the model. If it cannot load an update, it stops."""
        operations: list[Operation] = [Pause("keep")]
        if self._committed or not self._has_cache:
            operations.append(ClearCache(release=True))
        if self._committed:
            operations += [self._committed, FinishWeights(commit=True)]
        operations += self._adapters.values()
        operations += filter(None, (self._offloaded, self._prepared))
        if self._has_cache:
            operations.append(RestoreCache())
        if not self._paused:
            operations.append(Resume())
        return [Call(NO_REPLY, operation) for operation in operations]
