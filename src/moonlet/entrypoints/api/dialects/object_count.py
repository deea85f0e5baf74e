"""Refuses a prompt of very many small objects before they are read, which would take many seconds."""

from collections.abc import Iterable

from moonlet.common.errors import prompt_too_long
from moonlet.entrypoints.api.service import Service

_CHARACTERS_PER_OBJECT = 12  # a template writes at least this much around a message
_ALWAYS_READ = 50_000  # this many are read quickly, however low the limit on characters is
_NESTING_KEYS = ("content", "output", "tools", "tool_calls")


def check_object_count(service: Service, objects: Iterable[object], field: str) -> None:
    """`objects` are a request's messages or items, and its tools. Their parts are counted too."""
    budget = service.engine.prompter.budget
    limit = max(_ALWAYS_READ, budget.characters // _CHARACTERS_PER_OBJECT)
    found = list(objects)
    for each in found:  # the list grows as nested objects are found
        if len(found) > limit:
            amount = f"more than {limit:,} messages, parts and tools (--max-prompt-chars)"
            raise prompt_too_long(budget.tokens, amount, field)
        if isinstance(each, dict):
            for key in _NESTING_KEYS:
                if isinstance(each.get(key), list):
                    found += each[key]
