"""Which calls of an op are alike. They are one case, which is checked once and has one set of verdicts."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from torch import Tensor

from moonlet.kernels.formats import E2M1, WeightFormat
from moonlet.kernels.gpu.checks.trial import Maker, Trial, only_decodes, states
from moonlet.kernels.interface import Heads, Ops, Paging
from moonlet.kernels.low_rank import LowRankTable
from moonlet.kernels.reference import SlotCache, Stack


class CheckedOp:
    """An op that has both a Triton kernel and a floor."""

    def __init__(self, kernel: Callable[..., Any], makers: Mapping[str, Maker], stray_rows: float) -> None:
        parameters = list(inspect.signature(kernel).parameters.values())[1:]
        self.name = kernel.__name__
        self.kernel = kernel
        self.makers = makers
        self.stray_rows = stray_rows
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        self._counted = next(iter(makers))
        self._describers = {name: vars(maker).get("describe", _describe_rows) for name, maker in makers.items()}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    def tokens(self, arguments: Mapping[str, Any]) -> int:
        rows = arguments[self._counted]
        return len(rows[0] if isinstance(rows, tuple) else rows)

    def signature(self, arguments: Mapping[str, Any]) -> Hashable:
        """It has the shapes, formats and options, but neither the number of tokens nor any number that is passed."""
        describers = self._describers
        return self.name, *[
            None if value is None else describers.get(name, _describe_argument)(value)
            for name, value in arguments.items()
        ]


@dataclass(frozen=True)
class Case:
    op: CheckedOp
    arguments: Mapping[str, Any]  # of the first call

    def prepare(self, ops: Ops, tokens: int) -> tuple[dict[str, Any], list[Tensor]]:
        """Returns the arguments of a trial, and those tensors among them that the op writes."""
        trial = Trial(ops, self.arguments, tokens)
        arguments = dict(self.arguments)
        for name, maker in self.op.makers.items():
            if arguments[name] is not None:
                arguments[name] = maker(trial, arguments[name])
        return arguments, trial.results

    @property
    def widest_row(self) -> int:
        """The most elements that a token has in any argument or result."""
        values = [self.arguments[name] for name, maker in self.op.makers.items() if maker is not states]
        members = [each for value in values for each in (value if isinstance(value, tuple) else [value])]
        tensors = [each for each in members if isinstance(each, Tensor)]
        heads = max((tensor.shape[1] for tensor in tensors if tensor.ndim == 3), default=1)
        widths = [heads * value.outputs for value in self.arguments.values() if isinstance(value, Stack)]
        return max(widths + [tensor.shape[1:].numel() for tensor in tensors])

    @property
    def label(self) -> str:
        """It tells a reader which of the model's calls these are."""
        words = [_words(name, value, self.op.defaults[name]) for name, value in self.arguments.items()]
        if not any(isinstance(value, Stack | SlotCache | LowRankTable) for value in self.arguments.values()):
            first = next(value for value in self.arguments.values() if isinstance(value, Tensor))
            words.insert(0, f"rows of {'x'.join(map(str, first.shape[1:])) or 1}")
        return ", ".join(filter(None, words))


def _describe_argument(value: Any) -> Hashable:
    return "number" if type(value) in (int, float) else _describe(value, 0)


def _describe_rows(value: Any) -> Hashable:
    return _describe(value, 1)


def _describe(value: Any, first_dim: int) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape[first_dim:]
    if isinstance(value, Stack):
        return value.format, value.values.shape, value.gated
    if isinstance(value, tuple | list):
        return tuple(_describe(each, first_dim) for each in value)
    if is_dataclass(value):
        return tuple(_describe(each, first_dim) for each in vars(value).values())
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _words(name: str, value: Any, default: Any) -> str:
    if isinstance(value, Stack):
        count, rows, _ = value.values.shape
        stack = f"{count}x" if count > 1 else ""
        return f"{_format_name(value.format)} {stack}{rows}x{value.inputs}{' gated' if value.gated else ''}"
    if isinstance(value, SlotCache):
        return f"{'latent ' if value.latent else ''}cache of {value.keys.shape[1]}x{value.keys.shape[2]}"
    if isinstance(value, LowRankTable):
        return f"adapters of {value.count}x{value.outputs}x{value.inputs}"
    if isinstance(value, Paging):
        return "decoding" if only_decodes(value) else "prompts"
    if isinstance(value, Heads):
        return "" if value.q is None else f"{value.q.shape[1]} query heads"
    if isinstance(value, str):
        return value
    return name if value is True or (default is None and value is not None) else ""


def _format_name(format: WeightFormat) -> str:
    if not format.quantized:
        return str(format.dtype).removeprefix("torch.")
    kind = "fp" if format.fp8 or format.table == E2M1 else "table" if format.table else "int"
    return f"{kind}{format.bits}/{format.group_size or 'row'}"
