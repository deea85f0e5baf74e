"""Sends each call of an op to Triton's kernel or to the floor, by the verdict on its case and its size."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from moonlet.common.errors import LoadError
from moonlet.kernels.gpu.checks.cases import Case, CheckedOp
from moonlet.kernels.gpu.checks.faults import cause_of
from moonlet.kernels.gpu.checks.race import Race
from moonlet.kernels.gpu.checks.trial import Maker
from moonlet.kernels.gpu.checks.verdicts import SizeVerdict, VerdictFiles, agreed
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.interface import KernelReport, Ops

log = logging.getLogger(__name__)

Method = TypeVar("Method", bound=Callable[..., Any])

CHECKED_OPS: dict[str, CheckedOp] = {}


def checked(stray_rows: float = 0.0, **makers: Maker) -> Callable[[Method], Method]:
    """Puts a method of the Triton backend under the check and the race, against the floor's method of the same name.

    Each argument that depends on the tokens, or that the op writes, needs a maker from `trial`. The length of the
    first is the number of tokens. An op that picks among near ties may differ in a share of `stray_rows`.
    """

    def decorate(kernel: Method) -> Method:
        op = CHECKED_OPS[kernel.__name__] = CheckedOp(kernel, makers, stray_rows)

        @wraps(kernel)
        def dispatch(backend: Any, *args: Any, **kwargs: Any) -> Any:
            return backend.choices.call(op, args, kwargs)

        return cast(Method, dispatch)

    return decorate


class KernelChoices:
    def __init__(self, kernels: Ops, floor: Ops, stream: Stream) -> None:
        self._kernels = kernels
        self._floor = floor
        self._stream = stream
        self.overrides: dict[str, str] = {}  # An op that is named here goes to "triton" or "torch", unchecked.
        self.race: Race | None = None  # Without one, every kernel is trusted.
        self.store: Any = None  # that the ranks of a split model share
        self._files: VerdictFiles | None = None
        self._waiting: dict[Hashable, Case] = {}
        self._verdicts: dict[Hashable, list[SizeVerdict]] = {}
        self._labels: dict[Hashable, tuple[str, str]] = {}
        self._logged: set[tuple[str, str]] = set()

    def start_checking(self, overrides: Mapping[str, str]) -> None:
        for name in overrides.keys() - CHECKED_OPS.keys():
            raise LoadError(f"--kernel-override names {name!r}, and the ops are {', '.join(sorted(CHECKED_OPS))}.")
        self.overrides.update(overrides)
        self.race = Race(self._kernels, self._floor)
        self._files = VerdictFiles(self._stream.card, self._floor.precision)
        self._stream.checked = True

    def call(self, op: CheckedOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stream.flush_behind_lone_task()  # It is not done in the op, which would be blamed for a task that fails.
        if self.overrides.get(op.name) == "torch":
            return self._on_floor(op, args, kwargs)
        if not self.race or op.name in self.overrides:
            return op.kernel(self._kernels, *args, **kwargs)

        arguments = op.bind(args, kwargs)
        signature = op.signature(arguments)
        if signature not in self._verdicts:
            self._waiting.setdefault(signature, Case(op, arguments))
            if not self._stream.warming_up:
                self.settle()
        # A warm-up launches nothing. It only has the kernels compiled together, ahead of their trials.
        if self._stream.warming_up or not self._verdict(signature, op.tokens(arguments)).uses_floor:
            try:
                return op.kernel(self._kernels, *args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # It could not be built for this call, so it has written nothing yet.
                if self._stream.holds_tasks:  # The error may then be an earlier op's, whose results are lost.
                    raise
                if not self._stream.warming_up:
                    self._note(signature, [SizeVerdict(0, "failed", cause_of(error))])
        return self._on_floor(op, args, kwargs)

    def settle(self) -> None:
        """Finds the verdicts on the cases that have been met since the last time."""
        while self._waiting:
            assert self.race and self._files
            signature, case = self._waiting.popitem()
            with self._stream.fusing(on=False):
                verdicts = self._files.recall(signature, partial(self.race.run, case))
            if self.store:
                verdicts = agreed(self.store, signature, verdicts)
            self._labels[signature] = case.op.name, case.label
            self._note(signature, verdicts)
            if fault := self.race.device_fault():
                raise LoadError(
                    f"The {case.op.name} kernel ({case.label}) broke this process's use of the GPU ({fault}). "
                    "Start again, and torch will replace it."
                )

    def report(self) -> KernelReport:
        has_faults = any(verdict.is_fault for verdicts in self._verdicts.values() for verdict in verdicts)
        on_floor = {name for name, implementation in self.overrides.items() if implementation == "torch"}
        for signature, verdicts in self._verdicts.items():
            if any(verdict.uses_floor for verdict in verdicts):
                on_floor.add(self._labels[signature][0])
        return KernelReport(list(self._lines()), has_faults, sorted(on_floor))

    def _lines(self) -> Iterator[str]:
        """Gives a heading for each case, and under it a line for each class of sizes."""
        for name, implementation in sorted(self.overrides.items()):
            yield f"{name}: {implementation}, by --kernel-override"
        for signature in sorted(self._verdicts, key=self._labels.__getitem__):
            yield ": ".join(self._labels[signature])
            fewest = 1
            for verdict in (verdicts := self._verdicts[signature]):
                sizes = f"from {fewest}" if verdict is verdicts[-1] else f"{fewest} to {verdict.most_tokens}"
                finding = verdict.finding.upper() if verdict.is_fault else verdict.finding
                detail = f" ({verdict.detail})" if verdict.detail else ""
                yield f"  {sizes + ' tokens':18}{'torch' if verdict.uses_floor else 'triton':8}kernel {finding}{detail}"
                fewest = verdict.most_tokens + 1

    def _verdict(self, signature: Hashable, tokens: int) -> SizeVerdict:
        for verdict in self._verdicts[signature]:
            if tokens <= verdict.most_tokens:
                break
        return verdict

    def _note(self, signature: Hashable, verdicts: list[SizeVerdict]) -> None:
        """A fault often shows in many cases of an op, so only the first is logged."""
        self._verdicts[signature] = verdicts
        name, label = self._labels[signature]
        for verdict in verdicts:
            if verdict.finding in ("passed", "slower") or (name, verdict.finding) in self._logged:
                continue
            self._logged.add((name, verdict.finding))
            what = {"wrong": "is wrong", "failed": "failed", "unchecked": "is unchecked"}[verdict.finding]
            outcome = "torch replaces it there" if verdict.uses_floor else "it is used all the same"
            log.warning(
                f"The {name} kernel {what} for {label} ({verdict.detail}); {outcome}. "
                "`moonlet doctor MODEL` lists every kernel."
            )

    def _on_floor(self, op: CheckedOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stream.flush()  # torch's kernels would overtake those that are held back for fusion.
        return getattr(self._floor, op.name)(*args, **kwargs)
