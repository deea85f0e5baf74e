"""What the trials found, and the files that keep it for later starts."""

import hashlib
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import triton
from filelock import FileLock

from moonlet.kernels.gpu.card import Card, cache_folder
from moonlet.kernels.interface import Precision

_VERSION = 1
_DRIVER_VERSIONS = Path("/sys/module/nvidia/version"), Path("/sys/module/amdgpu/version")

Finding = Literal["passed", "slower", "wrong", "failed", "unchecked"]


class SizeVerdict(msgspec.Struct, frozen=True):
    """The finding on the kernel of one case, for one class of sizes."""

    most_tokens: int  # The last class of a case also takes all larger calls.
    finding: Finding
    detail: str = ""
    lasting: bool = True  # It is False if the cause may be gone by the next start, as a full disk may.
    floor_works: bool = True

    @property
    def is_fault(self) -> bool:
        return self.finding in ("wrong", "failed")

    @property
    def both_work(self) -> bool:
        return self.floor_works and not self.is_fault

    @property
    def uses_floor(self) -> bool:
        return self.is_fault or self.finding == "slower"


class VerdictFiles:
    """Each case has a file, in a folder that is named by all else that its verdicts depend on."""

    def __init__(self, card: Card, precision: Precision) -> None:
        drivers = [path.read_bytes() for path in _DRIVER_VERSIONS if path.exists()]
        versions = torch.__version__, torch.version.cuda, torch.version.hip, triton.__version__, drivers
        self.folder = cache_folder() / "verdicts" / _digest((_VERSION, card, precision, versions, _source_digest()))

    def recall(self, signature: Hashable, find: Callable[[], list[SizeVerdict]]) -> list[SizeVerdict]:
        """Returns the stored verdicts, or else finds and stores them.

        The ranks of a machine take turns, so one runs the trials and all choose alike.
        """
        path = self.folder / f"{_digest(signature)}.json"
        with ExitStack() as lock:
            with suppress(OSError):  # A folder that cannot be written only makes each start run the trials.
                self.folder.mkdir(parents=True, exist_ok=True)
                lock.enter_context(FileLock(path.with_suffix(".lock")))
            with suppress(OSError, msgspec.DecodeError):
                if stored := msgspec.json.decode(path.read_bytes(), type=list[SizeVerdict]):
                    return stored
            verdicts = find()
            if all(verdict.lasting for verdict in verdicts):
                with suppress(OSError):
                    path.write_bytes(msgspec.json.encode(verdicts))
            return verdicts


def agreed(store: Any, signature: Hashable, own: list[SizeVerdict]) -> list[SizeVerdict]:
    """Takes the choices of the first rank that met this case, except where one side is at fault on this rank.

    Races end differently on different machines. Ranks that then round differently could pick different experts.
    """
    published = store.compare_set(_digest(signature), "", msgspec.json.encode(own))
    first = {each.most_tokens: each for each in msgspec.json.decode(published, type=list[SizeVerdict])}
    verdicts = []
    for verdict in own:
        other = first.get(verdict.most_tokens, verdict)
        if verdict.both_work and other.uses_floor != verdict.uses_floor:
            verdict = SizeVerdict(verdict.most_tokens, "slower" if other.uses_floor else "passed", "as on another rank")
        verdicts.append(verdict)
    return verdicts


@cache
def _source_digest() -> str:
    """Any change to the kernels, the floor or the reference makes the verdicts stale, released or not."""
    return _digest([path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
