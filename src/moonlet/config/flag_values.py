"""Functions that read a flag's value from its text. Each raises a ValueError that says what it wanted."""

import json
import os
import re
from pathlib import Path
from typing import Any

from moonlet.common.text import decoded

_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def nonempty(text: str) -> str:
    """An unset shell variable gives an empty value, which must not switch off a guard such as a key."""
    if not text.strip():
        raise ValueError("it is empty")
    return text


def api_key(text: str) -> str:
    """A secret that was read from a file often ends in a line break, which no client could send."""
    return nonempty(text).strip()


def amount(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. The same holds for m and g."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)
    if not match:
        raise ValueError("it must be a number, such as 4096 or 32k")
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(float(number) * base ** _POWERS[suffix.upper()])


def space(text: str) -> int:
    """Reads a number of bytes, such as 256MiB, 8GB or 8g."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])(I?)B", text.upper())
    if match:
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        return int(float(number) * base ** _POWERS[prefix])
    count = amount(text)
    if count < 10**6:  # whoever writes 8 means gigabytes
        raise ValueError("it must be a size, such as 256MiB or 8GB")
    return count


def length(text: str) -> int | None:
    return None if text in ("-1", "auto") else amount(text)


def dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def cache_dtype(text: str) -> str:
    if text.startswith("fp8"):
        return "fp8"
    return "auto" if text in ("bfloat16", "float16") else text


def device(text: str) -> str:
    return "cuda" if text in ("gpu", "rocm") else text


def json_value(text: str) -> Any:
    # Given bytes, the parser skips the byte-order mark that "$(cat file.json)" may bring along.
    return json.loads(os.fsencode(text))


def json_object(text: str) -> dict[str, Any]:
    value = json_value(text)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def json_list(text: str) -> list[str]:
    value = json_value(text)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError('it must be a JSON list of strings, such as ["*"]')
    return value


def json_or_text(text: str) -> Any:
    """Reads the value of a dotted path into a JSON flag, where strings need no quotes."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def speculation(text: str) -> dict[str, Any]:
    """The name of a method is short for a JSON object with only that key."""
    return {"method": text} if text.isalnum() else json_object(text)


def template(text: str) -> str:
    """Returns the source of a template, which is given either directly or as a path."""
    if "{" in text:
        return text
    source = decoded(Path(nonempty(text)).expanduser().read_bytes())
    if not source:
        raise ValueError("the file is empty, or is not text")
    return source


def count(text: str) -> int:
    value = amount(text)
    if value < 1:
        raise ValueError("it must be at least 1")
    return value
