"""One call of a kernel, as a value that can be launched, joined with others, or only compiled."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

FEW_TOKENS = 16  # up to here, a step's time goes to launches and to reading weights


class Constants:
    """What a kernel is compiled for, as attributes. Triton tells its variants apart by their text.

    Triton 3.6 passes only numbers and types from one jitted function to another by itself. An attribute of another
    kind must first be given a name that is annotated with `tl.constexpr`.
    """

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)
        self._values = tuple(values.items())
        self._hash = hash(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._values == other._values

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self._values)})"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # this tells type checkers that the names vary


class Task(NamedTuple):
    """Every kernel takes the number of its first program, then its `arguments`, then its `constants`."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: Any
    writes: tuple[Tensor | None, ...] = ()  # of the arguments. It may read them all
    joins: Literal["beside", "beside or after"] | None = None  # other tasks, in one launch of four warps
    warps: int = 4
    stages: int = 1

    @classmethod
    def light(cls, kernel: Any, programs: int, *arguments: Any, writes: tuple[Any, ...], **constants: Any) -> "Task":
        """For a kernel that multiplies no matrices."""
        joins: Any = "beside or after" if programs == 1 else "beside" if programs <= FEW_TOKENS else None
        return cls(kernel, programs, arguments, Constants(**constants), writes, joins)


def leaves(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from leaves(argument) if isinstance(argument, tuple) else (argument,)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of some programs to get here, which then sees what all of them stored. None waits for another.

    One thread counts for its program, so barriers tie the others' stores and loads to it. The counter ends at 0 again.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, last)
    return last
