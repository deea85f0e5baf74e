"""What a layer does when it cannot read weights from disk in the middle of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

from moonlet.common.errors import EngineError


class ReadFailures:
    """A lone rank raises the error. One of several must finish the step, since the others wait for its results."""

    def __init__(self) -> None:
        self._noted: list[str] | None = None

    @contextmanager
    def noting(self) -> Iterator[list[str]]:
        """In here `report` raises nothing: the layer's result is wrong, and the step goes on."""
        self._noted = []
        try:
            yield self._noted
        finally:
            self._noted = None

    def report(self, error: EngineError) -> None:
        if self._noted is None:
            raise error
        self._noted.append(str(error))
