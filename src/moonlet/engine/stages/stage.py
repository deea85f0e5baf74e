"""What the engine's stages share. A request passes through the first, and the others if it is spoken."""

import logging
from dataclasses import dataclass
from typing import Protocol

import torch

from moonlet.chat.events import Event, Finish
from moonlet.chat.writer import ReplyWriter
from moonlet.errors import EngineError, RankError
from moonlet.runner.runner import Request

log = logging.getLogger(__name__)


@dataclass
class Job:
    """Once submitted, it belongs to the engine's thread."""

    request: Request
    writer: ReplyWriter
    voice: str | None = None
    started_at: float | None = None  # when it was first part of a step, by `time.monotonic`


Output = list[Event] | EngineError


def is_last(output: Output) -> bool:
    return isinstance(output, EngineError) or isinstance(output[-1], Finish)


def failure(error: Exception) -> EngineError:
    """What to tell a request that met this error. One that dooms every later request too is raised again."""
    if isinstance(error, RankError | torch.AcceleratorError):
        raise error
    if isinstance(error, EngineError):
        return error
    log.error("A request failed inside a step.", exc_info=error)
    return EngineError(f"The engine failed on this request ({type(error).__name__}); the log has the cause.")


class Stage(Protocol):
    @property
    def busy(self) -> bool: ...

    def step(self) -> list[tuple[int, Output]]:
        """Do some work. The stage that finishes last with a request emits its `Finish`."""

    def remove(self, id: int) -> None:
        """Harmless if the request is not in this stage."""
