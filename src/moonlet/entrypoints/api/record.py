"""What is known of the request being served, for its log line, its metrics and its span."""

import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

CLIENT_LEFT = 499  # nginx's status for a request whose client left before the response began

# The id of a stored response ends in 32 random hex digits, and whoever knows them can fetch it. The first 8 are enough
# to match a log line to a response, and leave too much to guess.
_RESPONSE_PREFIX = "resp_"
_LONG_HEX = re.compile(r"([0-9a-f]{8})[0-9a-f]{8,}", re.IGNORECASE)


@dataclass
class RequestRecord:
    """Its times are those of `time.monotonic`."""

    method: str = ""
    path: str = ""
    client: str | None = None
    from_page: bool = False  # it has an Origin header, which browsers add
    id: str | None = None  # the reply's id, or until there is one the client's X-Request-Id
    model: str | None = None  # the first name of the model that the request has reached
    status: int = CLIENT_LEFT  # until another is sent
    error: str | None = None  # why the request was refused or failed
    body_bytes: int = 0
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0

    # The rest is filled in only if the request reaches the model. The counts are sums over all its replies, and the
    # times are those of the earliest.
    parameters: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    scheduled: float | None = None
    first_token: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: set[str] = field(default_factory=set)

    @property
    def public_id(self) -> str | None:
        """The id as the log and the traces may show it."""
        return self.id and without_response_ids(self.id)

    def since_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else round(moment - self.arrived, 4)


def shorten_hex(text: str) -> str:
    """Cut every long run of hex digits, for text that may hold the id of something stored in any form."""
    return _LONG_HEX.sub(r"\1...", text)


def without_response_ids(text: str) -> str:
    """Like `shorten_hex`, but text that names no response stays whole."""
    return shorten_hex(text) if _RESPONSE_PREFIX in text else text


current: ContextVar[RequestRecord] = ContextVar("record")


def current_record() -> RequestRecord:
    """Return the record of the request being served. Outside a request it is a new one that nobody reads."""
    return current.get(None) or RequestRecord()
