"""Reads the lists and objects of a multipart form, which OpenAI's SDKs write as `name[]` and `name[key]`."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import BeforeValidator

from moonlet.common.errors import RequestError

_MAX_DEPTH = 16
_NAME = re.compile(rf"([^\[\]]+)((?:\[[^\[\]]+\]){{0,{_MAX_DEPTH}}})(\[\])?")


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


# Some clients write a list by repeating its name without brackets, so a list of one item looks like no list.
ListOrOne = BeforeValidator(_as_list)


def nested_fields(items: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """Return the form's fields as they would be in JSON. A name that is repeated gives a list."""
    fields: dict[str, Any] = {}
    for name, value in items:
        match = _NAME.fullmatch(name)
        if not match:
            raise RequestError("is not a name that a form's field can have", name[:80])
        root, keys, list_suffix = match.groups()
        *path, last = [root, *re.findall(r"\[(.+?)\]", keys)]
        parent = fields
        for key in path:
            parent = parent.setdefault(key, {})
            if not isinstance(parent, dict):
                raise RequestError("is given both as a value and as an object", root)
        if last not in parent:
            parent[last] = [value] if list_suffix else value
        elif isinstance(parent[last], list):
            parent[last].append(value)
        else:
            parent[last] = [parent[last], value]
    return fields
