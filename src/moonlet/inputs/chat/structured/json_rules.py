"""Writes the Lark rules for JSON values of given shapes.

llguidance's own compiler writes an object's keys in the schema's order, so a model that has passed an optional key
cannot go back to it. Here objects and arrays get rules of our own, and llguidance is left the plain values.
"""

import json
from dataclasses import dataclass
from typing import Any

from moonlet.inputs.chat.markup import well_formed
from moonlet.inputs.chat.structured.any_order import any_order
from moonlet.inputs.chat.structured.json_strings import quoted
from moonlet.inputs.chat.structured.lark import ANY_TEXT, RuleSet, all_of, any_of, literal, regex_literal, repeated
from moonlet.inputs.chat.structured.shapes import (
    ANY_VALUE,
    ArrayShape,
    ConstantsShape,
    Leaf,
    ObjectShape,
    Shape,
    ValueNode,
)


@dataclass(frozen=True)
class JsonStyle:
    """How the JSON is laid out. The separators and the whitespace are regexes."""

    item_separator: str = ", ?"
    key_separator: str = ": ?"
    whitespace: str | None = None  # what may stand between any two tokens; the grammar must `%ignore` it too
    required_in_order: bool = False


def json_text(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # Half of a surrogate pair can only be written as an escape.
    return text if well_formed(text) == text else json.dumps(value, separators=(",", ":"))


class JsonRules:
    def __init__(self, rules: RuleSet, style: JsonStyle) -> None:
        self._rules = rules
        self._style = style
        self._comma = regex_literal(style.item_separator)
        self._colon = regex_literal(style.key_separator)
        self._names: dict[ValueNode, str] = {}
        self._unwritten: list[ValueNode] = []
        self._quoted: dict[str, str] = {}

    def rule(self, shapes: list[Shape]) -> str:
        """The name of a rule for a value with one of these shapes."""
        name = self._name(ValueNode(shapes))
        while self._unwritten:
            node = self._unwritten.pop()
            self._rules.lines.append(f"{self._names[node]}: {' | '.join(map(self._shape, node.shapes))}")
        return name

    def _name(self, node: ValueNode) -> str:
        if node not in self._names:
            if len(node.shapes) == 1 and isinstance(node.shapes[0], ConstantsShape | Leaf):
                self._names[node] = self._shape(node.shapes[0])
            else:
                self._names[node] = self._rules.new_name()
                self._unwritten.append(node)
        return self._names[node]

    def _shape(self, shape: Shape) -> str:
        match shape:
            case ConstantsShape():
                return self._rules.terminal(" | ".join(literal(json_text(value)) for value in shape.values))
            case ArrayShape():
                return self._array(shape)
            case ObjectShape():
                return self._object(shape)
        if shape.schema is not None:
            return self._left_to_llguidance(shape.schema)
        assert shape.terminal is not None
        return self._rules.terminal(self._string(shape.terminal) if shape.type == "string" else shape.terminal)

    def _left_to_llguidance(self, schema: dict[str, Any]) -> str:
        options: dict[str, Any] = {
            "item_separator": self._style.item_separator,
            "key_separator": self._style.key_separator,
            "json_allow_general_unicode_escapes": True,
        }
        if self._style.whitespace:
            options["whitespace_pattern"] = self._style.whitespace
        else:
            options["whitespace_flexible"] = False
        return self._rules.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _string(self, terminal: str) -> str:
        if terminal not in self._quoted:
            self._quoted[terminal] = quoted(terminal)
        return self._quoted[terminal]

    def _array(self, shape: ArrayShape) -> str:
        if shape.max_items == 0:
            return '"[" "]"'
        choices = shape.distinct_choices
        if choices is not None:
            members = [(literal(json_text(value)), "") for value in choices]
            limits: dict[str, Any] = {"at_least": shape.min_items, "at_most": shape.max_items}
            return '"[" ' + any_order(self._rules, members, 0, closer='"]"', separator=self._comma, **limits)

        # The rule is built from the end: first the items that repeat, then each of the leading ones before them.
        leading = shape.prefix or [shape.item]
        tail = ""
        if shape.max_items is None or shape.max_items > len(leading):
            at_most = None if shape.max_items is None else shape.max_items - len(leading)
            tail = repeated(f"{self._comma} {self._name(shape.item)}", shape.min_items - len(leading), at_most)
        for index in reversed(range(len(leading))):
            separator = self._comma if index else ""
            tail = self._rules.rule(f"{separator} {self._name(leading[index])} {tail}")
            if index >= shape.min_items:
                tail += "?"
        return f'"[" {tail} "]"'

    def _object(self, shape: ObjectShape) -> str:
        is_free = not shape.listed and not shape.min_keys and shape.max_keys is None
        if is_free and [(key, node.shapes) for key, node in shape.others] == [(ANY_TEXT, [ANY_VALUE])]:
            return self._left_to_llguidance({"type": "object"})

        properties = shape.required | shape.optional
        members = [(literal(json_text(key)), f"{self._colon} {self._name(node)}") for key, node in properties.items()]
        others = []
        for terminal, node in shape.others:
            key = self._string(terminal)
            if shape.listed:
                key = all_of([key, "~" + any_of(literal(json_text(name)) for name in shape.listed)])
            others.append(f"{self._rules.terminal(key)} {self._colon} {self._name(node)}")
        return '"{" ' + any_order(
            self._rules,
            members,
            len(shape.required),
            closer='"}"',
            separator=self._comma,
            other=any_of(others) if others else None,
            required_in_order=self._style.required_in_order,
            at_least=shape.min_keys,
            at_most=shape.max_keys,
        )
