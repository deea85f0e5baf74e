"""A chat may give an earlier spoken turn by its `audio.id` alone. The model is then shown its transcript."""

import time
from typing import Any, NamedTuple

from moonlet.common.errors import RequestError
from moonlet.common.lru import LruCache

_KEPT_SECONDS = 3600


class Transcript(NamedTuple):
    text: str
    expires_at: int  # in Unix time

    def stored_bytes(self) -> int:
        return 512 + 4 * len(self.text)


Transcripts = LruCache[Transcript]  # by the id of their audio


def remember(transcripts: Transcripts, id: str, text: str) -> int:
    """Keep a spoken reply's transcript, and return the Unix time at which it expires."""
    expires_at = int(time.time()) + _KEPT_SECONDS
    transcripts.put(id, Transcript(text, expires_at))
    return expires_at


def with_transcripts(messages: list[Any], transcripts: Transcripts) -> list[Any]:
    """Return the messages with a transcript as the content of each spoken turn that has no other."""

    def filled(message: Any, field: str) -> Any:
        match message:
            case {"role": "assistant", "audio": {"transcript": str(text)}} if not message.get("content"):
                return message | {"content": text}
            case {"role": "assistant", "audio": {"id": str(id)}} if not message.get("content"):
                text, expires_at = transcripts.find(id) or ("", 0)
                if expires_at < time.time():
                    raise RequestError("is unknown or has expired; send the turn's transcript as content", field)
                return message | {"content": text}
        return message

    return [filled(message, f"messages[{index}].audio.id") for index, message in enumerate(messages)]
