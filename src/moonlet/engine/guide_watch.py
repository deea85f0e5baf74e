"""Keeps a front that is slow to advance its guides from holding up the other fronts' sequences."""

import threading
import time
from collections.abc import Callable

from moonlet.engine.messages import SetAllowedTokens

_PATIENCE_SECONDS = 0.02


class GuideWatch:
    """After each token of a sequence with a guide, the whole core waits for the front's `SetAllowedTokens`.

    If that is late, the watch pauses the sequence, which then sits out the steps until its front has answered.
    """

    def __init__(self, send: Callable[[SetAllowedTokens], object]) -> None:
        self._send = send
        self._awaited_since: dict[int, float] = {}  # by the core's id of the sequence
        self._lock = threading.Lock()  # A pause that came after its answer would never end.
        self._has_work = threading.Event()
        self._closed = False
        threading.Thread(target=self._watch, name="moonlet-guide-watch", daemon=True).start()

    def expect(self, id: int) -> None:
        """Call this before the front can see the sequence's token."""
        self._awaited_since[id] = time.monotonic()
        self._has_work.set()

    def answer(self, command: SetAllowedTokens) -> None:
        with self._lock:
            self.forget(command.id)
            self._send(command)

    def forget(self, id: int) -> None:
        self._awaited_since.pop(id, None)

    def close(self) -> None:
        self._closed = True
        self._has_work.set()

    def _watch(self) -> None:
        while not self._closed:
            self._has_work.wait()
            self._has_work.clear()
            while self._awaited_since:
                time.sleep(_PATIENCE_SECONDS / 2)
                self._pause_late_sequences()

    def _pause_late_sequences(self) -> None:
        with self._lock:
            for id, since in self._awaited_since.copy().items():
                if time.monotonic() - since > _PATIENCE_SECONDS:
                    self.forget(id)
                    self._send(SetAllowedTokens(id, None))
