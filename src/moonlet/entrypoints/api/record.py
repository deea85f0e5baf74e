"""What is known of the HTTP request in hand, for its log line, its metrics and its span."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Record:
    method: str = ""
    path: str = ""
    client: str | None = None
    id: str | None = None
    status: int = 499  # until one is sent: the client has left
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0

    # Of all its replies. The times are those of the earliest, by `time.monotonic`.
    parameters: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    scheduled: float | None = None
    first_token: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: set[str] = field(default_factory=set)

    def since_arrival(self, moment: float | None) -> float | None:
        return moment and round(moment - self.arrived, 4)


current: ContextVar[Record] = ContextVar("record")


def in_hand() -> Record:
    """On a WebSocket, one that nobody reads."""
    return current.get(None) or Record()
