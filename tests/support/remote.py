"""A server for child processes to run."""

import os
import signal

import numpy as np
from numpy.typing import NDArray

from moonlet import RequestError
from moonlet.ipc.rpc import remote


class Recorder:
    def __init__(self):
        self.notes = []

    @remote
    def note(self, text: str) -> None:
        self.notes.append(text)


class Calculator:
    def __init__(self, connection):
        self._connection = connection

    @remote
    def scale(self, values: NDArray[np.float32], factor: float) -> NDArray[np.float32]:
        self._connection.notify(Recorder.note, "scaling")
        return values * factor

    @remote
    def divide(self, numerator: int, denominator: int) -> float:
        if numerator < 0:
            raise RequestError("must not be negative", "numerator")
        return numerator / denominator

    @remote
    def crash(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def secret(self) -> str:
        return "not remote"
