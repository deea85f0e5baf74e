"""Reads the values of `mm_processor_kwargs`."""

from collections.abc import Mapping
from typing import Any

from moonlet.common.errors import RequestError

Options = Mapping[str, Any]


def number(options: Options, key: str, default: float, limit: float = 1e9) -> float:
    value = options.get(key)
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= limit:
        raise RequestError(f"must be a number above 0 and at most {limit:,.0f}", f"mm_processor_kwargs.{key}")
    return value


def count(options: Options, key: str, default: int, limit: float = 1e9) -> int:
    return max(1, int(number(options, key, default, limit)))


def switch(options: Options, key: str, default: bool = False) -> bool:
    value = options.get(key)
    if not isinstance(value, bool | None):
        raise RequestError("must be true or false", f"mm_processor_kwargs.{key}")
    return default if value is None else value
