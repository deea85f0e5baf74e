"""What the engine's stages share. Every sequence passes through the text stage, and a spoken one through speech too."""

import logging
from collections.abc import Iterator
from typing import Protocol

import torch

from moonlet.common.errors import EngineError, MoonletError, RankError, RequestError
from moonlet.engine.messages import EngineCoreOutputs

log = logging.getLogger(__name__)


def failure(error: Exception) -> MoonletError:
    """Returns what to tell a request that met this error. An error that dooms every later request is raised again."""
    if isinstance(error, RankError | torch.AcceleratorError):
        raise error
    if isinstance(error, EngineError | RequestError):
        return error
    log.error("A request failed inside a step.", exc_info=error)
    return EngineError(f"The engine failed on this request ({type(error).__name__}); the log has the cause.")


class Stage(Protocol):
    def step(self) -> Iterator[EngineCoreOutputs]:
        """Does some work, and yields at least once if there was any. Commands are handled at each yield."""

    def remove(self, id: int) -> None:
        """It does nothing if the sequence is not in this stage."""
