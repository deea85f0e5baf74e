"""The Lark grammar of all that follows the marker that opens a reply's calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moonlet.inputs.chat import schemas
from moonlet.inputs.chat.any_order import any_order
from moonlet.inputs.chat.json_rules import compiles, literal, value_rules
from moonlet.inputs.chat.markers import Calls, JsonCalls, TaggedCalls, XmlCalls

Marker = Callable[[str], str]  # spells one in Lark

_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}
_END_OF_VALUE = literal("\n</parameter>\n")


def call_rules(form: Calls, functions: Sequence[Mapping[str, Any]], marker: Marker, single: bool, strict: bool) -> str:
    """Unless `strict`, any arguments will do."""
    names = [function["name"] for function in functions]
    match form:
        case TaggedCalls():
            lines = _tagged(form, names, marker, single)
        case JsonCalls():
            lines = _json(form, names, marker, single)
        case XmlCalls():
            lines = _xml(form, names, marker, single)
    for index, function in enumerate(functions):
        name, schema = f"arguments_{index}", _arguments(function, form) if strict else {"type": "object"}
        lines.append(_parameters(name, schema) if isinstance(form, XmlCalls) else value_rules(name, schema, _OPTIONS))
    return "\n".join(lines)


def _arguments(function: Mapping[str, Any], form: Calls) -> dict[str, Any]:
    """The tightest form of the function's schema that compiles. An agent cannot mend its tools, so none is refused."""
    schema = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "required", "title", "description"}:
        schema |= {"additionalProperties": bool(schema.get("required"))}
    schema = schemas.closed(schemas.in_writing_order(schema, by_name=isinstance(form, TaggedCalls)))
    return next(dict(looser) for looser in schemas.loosenings(schema, _compiles) if _compiles(looser))


def _compiles(schema: dict[str, Any]) -> bool:
    return compiles(schema, _OPTIONS)


def _tagged(form: TaggedCalls, names: Sequence[str], marker: Marker, single: bool) -> list[str]:
    heads = (f"{literal(f'functions.{name}:')} NUMBER" if form.numbered else literal(name) for name in names)
    bodies = (f"{head} {marker(form.arguments)} arguments_{n}" for n, head in enumerate(heads))
    return [
        f"start: call{'' if single else '+'} {marker(form.end_section)}",
        f"call: {marker(form.call)} ({' | '.join(bodies)}) {marker(form.end_call)}",
        "NUMBER: /[0-9]{1,5}/",
    ]


def _json(form: JsonCalls, names: Sequence[str], marker: Marker, single: bool) -> list[str]:
    """The name comes first, whatever the model's habit: the arguments cannot be held to a schema before it is known."""
    heads = (literal(f'{{"name": {literal(name)}, "arguments": ') for name in names)
    call = "call: (" + " | ".join(f"{head} arguments_{n}" for n, head in enumerate(heads)) + ') "}"'
    if form.closer is None:
        return ['start: /[ \\n]/? "[" call' + ("" if single else ' ("," " "? call)*') + ' "]"', call]
    return [*_blocks(marker(form.openers[0]), marker(form.closer), single), call]


def _xml(form: XmlCalls, names: Sequence[str], marker: Marker, single: bool) -> list[str]:
    heads = (literal(f"<function={name}>\n") for name in names)
    return [
        *_blocks(marker(form.openers[0]), marker(form.closer), single),
        "call: " + " | ".join(f"{head} arguments_{n}" for n, head in enumerate(heads)),
        f"text[lazy]: /(?s:.*)/ {_END_OF_VALUE}",
    ]


def _blocks(opener: str, closer: str, single: bool) -> list[str]:
    more = "" if single else f' ("\\n"? {opener} block)*'
    return [f"start: block{more}", f'block: "\\n"? call "\\n"? {closer}']


def _parameters(name: str, schema: dict[str, Any]) -> str:
    """A value that may be a string is bare text, held only to a list of choices. Any other is JSON."""
    lines, members = [], []
    properties, required = schemas.members(schema)
    for index, (key, value) in enumerate(properties.items()):
        kinds, rule = schemas.types(value, schema), "text"
        if kinds == {"string"} and "enum" in value:
            rule = "(" + " | ".join(literal(str(choice)) for choice in value["enum"]) + f") {_END_OF_VALUE}"
        elif "string" not in kinds:
            definitions = ("$defs", "definitions") if '"$ref"' in json.dumps(value) else ()
            if _compiles(value := value | {key: schema[key] for key in definitions if key in schema}):
                lines.append(value_rules(f"{name}_value{index}", value, _OPTIONS))
                rule = f"{name}_value{index} {_END_OF_VALUE}"
        members.append((literal(f"<parameter={key}>\n"), rule))
    other = None
    if schema.get("additionalProperties") is not False:
        listed = f" & ~({' | '.join(key for key, _ in members)})" if members else ""
        lines.append(f"{name.upper()}_OTHER: /<parameter=[^<>\\n]+>\\n/{listed}")
        other = f"{name.upper()}_OTHER text"
    return "\n".join([any_order(name, members, required, closer='"</function>"', other=other), *lines])
