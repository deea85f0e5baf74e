"""Lark rules for JSON whose keys may come in any order.

llguidance writes an object's keys in the schema's order, so a model that has passed an optional one cannot go back to
it. Here objects, and what leads to them, become rules of our own. All other values are left to llguidance.
"""

import json
from collections.abc import Mapping
from typing import Any

from moonlet.inputs.chat import schemas
from moonlet.inputs.chat.any_order import any_order
from moonlet.inputs.chat.markup import well_formed
from moonlet.inputs.chat.schemas import Schema

Options = Mapping[str, Any]  # of llguidance's JSON compiler

MAX_KEYS = 5000  # of one object; llguidance compiles them in quadratic time

_ALWAYS = {"json_allow_general_unicode_escapes": True, "coerce_one_of": True}
_OBJECT = {"properties", "required", "additionalProperties"}
_ARRAY = {"items", "minItems", "maxItems"}
_CHOICES = {"$ref", "anyOf", "oneOf", "allOf"}
_LEFT_ALONE = {"enum", "const", "prefixItems", "patternProperties", "minProperties", "maxProperties"}
_CONSTRAINTS = _OBJECT | _ARRAY | _CHOICES | _LEFT_ALONE
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"/'


def literal(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False)


def check(schema: Schema, options: Options) -> None:
    """Raise a `ValueError` that says why, if the schema cannot become a grammar."""
    if schemas.widest(schema) > MAX_KEYS:
        raise ValueError(f"an object may have at most {MAX_KEYS:,} properties")
    if fault := _fault(json.dumps({"grammars": [{"json_schema": _with_options(schema, options)}]})):
        raise ValueError(fault)


def compiles(schema: Schema, options: Options) -> bool:
    try:
        check(schema, options)
    except ValueError:
        return False
    return True


def value_rules(name: str, schema: Schema, options: Options, required_in_order: bool = False) -> str:
    """The rule `name` and those that it needs, for a schema that compiles."""
    try:
        rules = _Rules(name, schema, options, required_in_order).text()
    except _Entangled:
        return _fixed_order(name, schema, options)
    # A part that no value satisfies compiles only within its schema.
    return _fixed_order(name, schema, options) if _fault(f"start: {name}\n{rules}") else rules


def _fault(grammar: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else None


def _fixed_order(name: str, schema: Schema, options: Options) -> str:
    return f"{name}: %json {json.dumps(_with_options(schema, options))}"


def _with_options(schema: Schema, options: Options) -> Schema:
    return schema | {"x-guidance": {**_ALWAYS, **options}}


class _Entangled(Exception):
    """A part that must be left to llguidance refers to another, and so cannot stand alone."""


class _Rules:
    def __init__(self, prefix: str, root: Schema, options: Options, required_in_order: bool) -> None:
        self._prefix, self._root, self._options, self._required_in_order = prefix, root, options, required_in_order
        self._comma, self._colon = f"/{options['item_separator']}/", f"/{options['key_separator']}/"
        self._names: dict[str, str] = {}  # by the text of the schema, which also ends cycles of references
        self._pending: list[tuple[str, Schema]] = []
        self._lines: list[str] = []

    def text(self) -> str:
        self._lines.append(f"{self._prefix}: {self._value(self._root)}")
        while self._pending:
            self._define(*self._pending.pop())
        return "\n".join(self._lines)

    def _value(self, schema: Schema) -> str:
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[text], schema))
        return self._names[text]

    def _define(self, name: str, schema: Schema) -> None:
        given = schema if isinstance(schema, dict) else {} if schema else {"enum": []}
        schema = {key: value for key, value in given.items() if key not in ("$defs", "definitions")}
        text = json.dumps(schema)
        if ('"properties":' in text or '"$ref":' in text) and (body := self._body(name, schema)):
            self._lines.append(f"{name}: {body}")
        elif '"$ref":' in text:
            raise _Entangled
        else:
            self._lines.append(_fixed_order(name, schema, self._options))

    def _body(self, name: str, schema: dict[str, Any]) -> str | None:
        keywords = schema.keys() & _CONSTRAINTS
        kind = schema.get("type", "object" if "properties" in schema else None)
        if len(keywords) == 1 and keywords <= _CHOICES:
            return self._choice(schema, keywords.pop(), kind)
        if kind == "object" and keywords <= _OBJECT:
            return self._object(name, schema)
        if kind == "array" and keywords <= _ARRAY:
            return self._array(schema)
        if isinstance(kind, list) and keywords <= _OBJECT | _ARRAY:
            return " | ".join(
                self._value({"type": each} if each == "null" else schema | {"type": each}) for each in kind
            )
        return None

    def _choice(self, schema: dict[str, Any], keyword: str, kind: object) -> str | None:
        members = [schemas.referent(self._root, schema[keyword])] if keyword == "$ref" else schema[keyword]
        if keyword == "allOf" and len(members) > 1:
            return None
        if all(isinstance(member, dict) and kind in (None, member.get("type")) for member in members):
            return " | ".join(map(self._value, members))
        return None

    def _array(self, schema: dict[str, Any]) -> str | None:
        item, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        if not isinstance(item, dict) or most == 0:
            return None
        more = f"({self._comma} {self._value(item)}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" {self._value(item)} {more} "]"' + ("" if least else ' | "[" "]"')

    def _object(self, name: str, schema: dict[str, Any]) -> str:
        properties, required = schemas.members(schema)
        keys = [literal(json.dumps(key, ensure_ascii=False)) for key in properties]
        values = [f"{self._colon} {self._value(value)}" for value in properties.values()]
        other = None
        if (others := schema.get("additionalProperties", True)) is not False:
            self._lines.append(f"{name.upper()}_OTHER: {_STRING}" + (f" & ~({' | '.join(keys)})" if keys else ""))
            other = f"{name.upper()}_OTHER {self._colon} {self._value(others)}"
        rules = any_order(
            f"{name}_members",
            list(zip(keys, values, strict=True)),
            required,
            closer='"}"',
            separator=self._comma,
            other=other,
            required_in_order=self._required_in_order,
        )
        self._lines.append(rules)
        return f'"{{" {name}_members'
