"""What the engine's stages share. A reply passes through the first, and the others if it is spoken."""

import logging
from collections.abc import Iterator
from typing import Protocol

import torch

from moonlet.common.errors import EngineError, RankError
from moonlet.engine.messages import Outputs

log = logging.getLogger(__name__)


def failure(error: Exception) -> EngineError:
    """What to tell a request that met this error. One that dooms every later request too is raised again."""
    if isinstance(error, RankError | torch.AcceleratorError):
        raise error
    if isinstance(error, EngineError):
        return error
    log.error("A request failed inside a step.", exc_info=error)
    return EngineError(f"The engine failed on this request ({type(error).__name__}); the log has the cause.")


class Stage(Protocol):
    def step(self) -> Iterator[Outputs]:
        """Do some work, and yield at least once if there was any. Commands are obeyed at each yield."""

    def remove(self, id: int) -> None:
        """Harmless if the reply is not in this stage."""
