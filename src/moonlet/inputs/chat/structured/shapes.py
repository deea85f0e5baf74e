"""Works out the forms that each value of a schema may take, so that a grammar can be written for them.

References and the combining keywords are expanded until a value has a plain list of shapes: constants, scalars, arrays
and objects. A shape may allow less than the schema, as when an object takes no unlisted keys. It allows more in only a
few cases, which the check of the finished output catches: a `oneOf` whose branches overlap, `uniqueItems` over many
possible values, very large limits, and counts of keys in an object with both listed and unlisted ones.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from moonlet.inputs.chat.structured.formats import FORMATS
from moonlet.inputs.chat.structured.lark import ANY_TEXT, TextMatcher, all_of, regex_literal
from moonlet.inputs.chat.structured.numbers import NumberRange, plain
from moonlet.inputs.chat.structured.patterns import Pattern
from moonlet.inputs.chat.structured.schemas import TYPES, Keywords, Schema, SchemaError, WorkLimit, type_of
from moonlet.inputs.chat.structured.validation import find_violation

MAX_KEYS = 5000  # of one object; llguidance compiles them in quadratic time
MAX_COUNTED = 64  # the keys or distinct items that a rule can count, one to each bit of its parameter
_MAX_LISTED_NUMBERS = 1000
# More look-aheads can overwhelm the lexer in mid-reply, which must not happen to a tool that is not strict.
_MAX_LOOSE_LOOKAHEADS = 2
_MAX_TERMINAL_LENGTH = 8192  # each character that a terminal counts takes about 70 of the lexer's million states
_MAX_TERMINAL_MIN_LENGTH = 1024  # the lexer walks this far at once, to see that some string fits
_MAX_LIMIT = 10**6  # a larger `maxItems` or `maxLength` is beyond any reply
_MAX_OVERLAPPING_PATTERNS = 3

# A schema without `type` is taken to be about the type that its keywords apply to.
_KEYWORDS_OF_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
    | {"minProperties", "maxProperties", "dependentSchemas"},
}
_EXPANDED = ("$ref", "allOf", "anyOf")


@dataclass(eq=False)
class ValueNode:
    """One place in a JSON value, with the shapes that it may have there. It has none if no value fits."""

    shapes: list["Shape"] = field(default_factory=list)

    @property
    def types(self) -> set[str]:
        """The JSON types of its values. An integer is a number."""
        found: set[str] = set()
        for shape in self.shapes:
            if isinstance(shape, ConstantsShape):
                found.update(map(type_of, shape.values))
            else:
                found.update(TYPES if shape.type is None else [shape.type])
        return found


@dataclass
class ConstantsShape:
    values: list[Any]


@dataclass
class Leaf:
    """A value without parts of its own. Its `terminal`, if it has one, matches its bare text.

    In JSON its `schema` is left to llguidance's own compiler, if it has one.
    """

    type: str | None  # None for any value
    terminal: str | None = None
    schema: dict[str, Any] | None = None


@dataclass
class ArrayShape:
    prefix: list[ValueNode]
    item: ValueNode
    min_items: int
    max_items: int | None
    unique: bool
    type = "array"

    @property
    def distinct_choices(self) -> list[Any] | None:
        """The values from which the items of a set are drawn, if they are few enough for a rule to track."""
        constants = [shape for shape in self.item.shapes if isinstance(shape, ConstantsShape)]
        if not self.unique or self.prefix or len(constants) < len(self.item.shapes):
            return None
        values = {json.dumps(value, sort_keys=True): value for shape in constants for value in shape.values}
        return list(values.values()) if len(values) <= MAX_COUNTED else None


@dataclass
class ObjectShape:
    required: dict[str, ValueNode]
    optional: dict[str, ValueNode]
    others: list[tuple[str, ValueNode]]  # unlisted keys, as a terminal for their bare text, and their values
    listed: list[str]  # every key that the schema names, even one that is forbidden
    min_keys: int
    max_keys: int | None
    type = "object"


Shape = ConstantsShape | Leaf | ArrayShape | ObjectShape
ANY_VALUE = Leaf(None, ANY_TEXT, {})


def find_shapes(schemas: Sequence[Schema], strict: bool, limit: WorkLimit, close_all: bool = False) -> ValueNode:
    """The root node of the values that fit all the `schemas`.

    A keyword that no grammar can enforce raises `SchemaError` if `strict`, and is otherwise passed over. With
    `close_all`, even an object whose `properties` is empty takes no keys.
    """
    return _ShapeFinder(strict, limit, close_all).find(schemas)


class _ShapeFinder:
    def __init__(self, strict: bool, limit: WorkLimit, close_all: bool) -> None:
        self._strict = strict
        self._limit = limit
        self._close_all = close_all
        self._nodes: dict[frozenset[int], tuple[ValueNode, Sequence[Schema]]] = {}  # by the ids of their schemas
        self._unfinished: list[tuple[ValueNode, Sequence[Schema]]] = []
        self._is_empty: dict[str, bool] = {}  # by terminal
        self._contradiction: Sequence[Keywords] = ()  # the latest that was met, for the error message

    def find(self, schemas: Sequence[Schema]) -> ValueNode:
        root = self._node(schemas)
        while self._unfinished:
            node, schemas = self._unfinished.pop()
            node.shapes = self._shapes(schemas)
        self._drop_impossible_shapes()
        if not root.shapes:
            keywords = {keyword for schema in self._contradiction for keyword in schema} or {"required"}
            raise SchemaError("`, `".join(sorted(keywords)), "can be met by no value")
        return root

    def _node(self, schemas: Sequence[Schema]) -> ValueNode:
        schemas = [schema for schema in schemas if schema is not True]
        key = frozenset(map(id, schemas))
        if key not in self._nodes:
            self._nodes[key] = (ValueNode(), schemas)
            self._unfinished.append(self._nodes[key])
        return self._nodes[key][0]

    def _shapes(self, schemas: Sequence[Schema]) -> list[Shape]:
        shapes = []
        for branch in self._branches(schemas):
            found = self._branch_shapes(branch)
            if not found:
                self._contradiction = branch
            shapes += found
        return shapes

    def _branches(self, schemas: Sequence[Schema]) -> Iterator[list[Keywords]]:
        """Each way to choose among the unions, as the list of schemas whose own keywords then apply."""
        # A state has the schemas taken so far, those still to take, and the unions still to choose from.
        states: list[tuple[dict[int, Keywords], list[Schema], list[list[Schema]]]] = [({}, list(schemas), [])]
        while states:
            taken, pending, unions = states.pop()
            self._limit.spend(1 + len(taken) + len(pending) + len(unions))
            for schema in pending:  # which grows during the loop
                if isinstance(schema, dict) and id(schema) not in taken:
                    self._limit.spend(1)
                    taken[id(schema)] = schema
                    pending += [schema["$ref"].target] if "$ref" in schema else []
                    pending += schema.get("allOf", [])
                    unions += _unions(schema)
            if any(schema is False for schema in pending):
                continue
            if unions:
                self._limit.spend(len(unions[0]) * (len(taken) + len(unions)))
                states += [(dict(taken), [choice], unions[1:]) for choice in reversed(unions[0])]
            else:
                yield list(taken.values())

    def _branch_shapes(self, branch: list[Keywords]) -> list[Shape]:
        for schema in branch:
            for keyword in ("const", "enum"):
                if keyword in schema:
                    values = schema["enum"] if keyword == "enum" else [schema["const"]]
                    others = [{key: value for key, value in schema.items() if key != keyword}]
                    return self._constants(values, others + [other for other in branch if other is not schema])

        types = _allowed_types(branch)
        if types is None:
            self._refuse(branch, "not", "if")
            return [ANY_VALUE]
        shapes: list[Shape] = []
        for name in types:
            if name in ("null", "boolean"):
                shapes += self._constants([None] if name == "null" else [True, False], branch)
            elif name in ("integer", "number"):
                shapes += self._numbers(branch, name)
            else:
                self._refuse(branch, "not", "if")
                shapes += {"string": self._strings, "array": self._arrays, "object": self._objects}[name](branch)
        return shapes

    def _refuse(self, branch: list[Keywords], *keywords: str) -> None:
        for keyword in keywords:
            if self._strict and _values(branch, keyword):
                raise SchemaError(keyword, "cannot be enforced here")

    def _constants(self, values: Sequence[Any], branch: list[Keywords]) -> list[Shape]:
        """Each value is simply tried, so every keyword holds for these."""
        checks = [{key: value for key, value in schema.items() if key not in _EXPANDED} for schema in branch]
        checks = [check for check in checks if check]
        self._limit.spend(len(values) * sum(1 + len(check.get("oneOf", ())) for check in checks) // 4)
        fitting = [value for value in values if not any(find_violation(value, check) for check in checks)]
        return [ConstantsShape(fitting)] if fitting else []

    def _numbers(self, branch: list[Keywords], name: str) -> list[Shape]:
        numbers = NumberRange.of(branch, is_integer=name == "integer")
        if numbers.is_empty:
            return []
        is_bounded = numbers.low is not None or numbers.high is not None
        terminal = numbers.terminal()
        listed = numbers.listed(MAX_COUNTED if terminal else _MAX_LISTED_NUMBERS)
        if listed is not None:
            return self._constants(listed, branch)
        self._refuse(branch, "not", "if")
        if not is_bounded and not _values(branch, "multipleOf"):
            return [Leaf("number", schema={"type": name})]
        if terminal:
            return [Leaf("number", terminal)]

        assert numbers.step is not None
        limits = {"minimum": numbers.low, "maximum": numbers.high, "multipleOf": numbers.step}
        schema: dict[str, Any] = {keyword: plain(limit) for keyword, limit in limits.items() if limit is not None}
        schema["type"] = "integer" if numbers.step.denominator == 1 else "number"
        try:
            TextMatcher(f"start: %json {json.dumps(schema)}")
        except ValueError as error:
            if self._strict:
                raise SchemaError("multipleOf", "cannot be enforced", str(error)) from None
            schema = {"type": name}
        return [Leaf("number", schema=schema)]

    def _strings(self, branch: list[Keywords]) -> list[Shape]:
        shortest = max(_values(branch, "minLength"), default=0)
        longest = _upper_limit(branch, "maxLength")
        if longest is not None and longest < shortest:
            return []
        counted = "" if longest is None or longest > _MAX_TERMINAL_LENGTH else longest
        counts = f"{min(shortest, _MAX_TERMINAL_MIN_LENGTH)},{counted}"
        lengths = [] if counts == "0," else [f"/(?s:.{{{counts}}})/"]
        patterns = [
            each.terminal
            for each in _values(branch, "pattern")
            if self._strict or each.num_lookaheads <= _MAX_LOOSE_LOOKAHEADS
        ]
        formats = [regex_literal(FORMATS[name]) for name in _values(branch, "format") if name in FORMATS]
        if not patterns and not formats:
            schema = {"type": "string", "minLength": shortest} | ({} if longest is None else {"maxLength": longest})
            return [Leaf("string", lengths[0] if lengths else ANY_TEXT, schema)]

        # zod gives a pattern along with the format, and its time has no zone, which the format requires.
        attempts = [patterns + formats, patterns] if patterns and formats else [patterns + formats]
        for conditions in attempts:
            terminal = all_of(conditions + lengths)
            try:
                if not self._matches_nothing(terminal):
                    return [Leaf("string", terminal)]
            except ValueError as error:
                if self._strict:
                    raise SchemaError("pattern" if patterns else "format", "cannot be enforced", str(error)) from None
                return [Leaf("string", ANY_TEXT, {"type": "string"})]
        return []

    def _matches_nothing(self, terminal: str) -> bool:
        if terminal not in self._is_empty:
            self._limit.spend(20)
            self._is_empty[terminal] = TextMatcher.of_terminal(terminal).is_empty
        return self._is_empty[terminal]

    def _arrays(self, branch: list[Keywords]) -> list[Shape]:
        self._refuse(branch, "contains")

        def item(index: int) -> ValueNode:
            prefixes = [schema.get("prefixItems", ()) for schema in branch]
            pairs = zip(branch, prefixes, strict=True)
            return self._node(
                [each[index] if index < len(each) else schema.get("items", True) for schema, each in pairs]
            )

        prefix_length = max(map(len, _values(branch, "prefixItems")), default=0)
        self._limit.spend(prefix_length * len(branch))
        shape = ArrayShape(
            prefix=[item(index) for index in range(prefix_length)],
            item=item(prefix_length),
            min_items=max(_values(branch, "minItems"), default=0),
            max_items=_upper_limit(branch, "maxItems"),
            unique=bool(_values(branch, "uniqueItems")),
        )
        return [shape]

    def _objects(self, branch: list[Keywords]) -> list[Shape]:
        self._refuse(branch, "dependentSchemas")
        if not any(schema.keys() & _KEYWORDS_OF_TYPE["object"] for schema in branch):
            return [ObjectShape({}, {}, [(ANY_TEXT, self._node([]))], [], 0, None)]
        required = dict.fromkeys(name for names in _values(branch, "required") for name in names)
        names = dict.fromkeys(name for properties in _values(branch, "properties") for name in properties) | required
        patterns = list(dict.fromkeys(pattern for each in _values(branch, "patternProperties") for pattern in each))
        min_keys = max(_values(branch, "minProperties"), default=0)

        name_schemas = _values(branch, "propertyNames")
        name_terminals = []
        for shape in self._shapes([{"type": ["string"]}, *name_schemas]):
            if isinstance(shape, ConstantsShape):
                names |= dict.fromkeys(shape.values)
            elif isinstance(shape, Leaf) and shape.terminal:
                name_terminals.append(shape.terminal)
        if len(names) > MAX_KEYS:
            raise ValueError(f"an object may have at most {MAX_KEYS:,} properties")
        self._limit.spend(len(names) * (len(branch) + len(patterns)))

        values = {}
        for name in names:
            if any(find_violation(name, schema) for schema in name_schemas):
                values[name] = self._node([False])
            else:
                matching = tuple(pattern for pattern in patterns if pattern.search(name))
                values[name] = self._node(_value_schemas(branch, name, matching))

        others = []
        is_closed = self._is_closed(branch) and (len(names) >= min_keys or bool(patterns))
        for matching in _pattern_sets(patterns):
            schemas = _value_schemas(branch, None, matching)
            if (is_closed and not matching) or any(schema is False for schema in schemas):
                continue
            conditions = [pattern.terminal if pattern in matching else f"~{pattern.terminal}" for pattern in patterns]
            for terminal in name_terminals:
                terminal = all_of([terminal, *conditions]) if conditions else terminal
                if not conditions or not self._matches_nothing(terminal):
                    others.append((terminal, self._node(schemas)))

        shape = ObjectShape(
            required={name: node for name, node in values.items() if name in required},
            optional={name: node for name, node in values.items() if name not in required},
            others=others,
            listed=list(names),
            min_keys=min_keys,
            max_keys=_upper_limit(branch, "maxProperties"),
        )
        return [shape]

    def _is_closed(self, branch: list[Keywords]) -> bool:
        """An object that lists its properties or their patterns gets no others unless it says so.

        The schema allows them, but a model that has finished would be free to go on inventing keys.
        """
        if _values(branch, "additionalProperties"):
            return False
        if any(_values(branch, "patternProperties")):
            return True
        listings = _values(branch, "properties")
        lists_a_key = any(schema is not False for properties in listings for schema in properties.values())
        return lists_a_key or (self._close_all and bool(listings))

    def _drop_impossible_shapes(self) -> None:
        """Removes whatever needs a value that cannot exist, so that no grammar leads the model into a dead end."""
        possible: set[ValueNode] = set()
        undecided = [node for node, _ in reversed(self._nodes.values())]
        while True:
            for node in undecided:
                self._limit.spend(1)
                if any(_without_impossible_parts(shape, possible) for shape in node.shapes):
                    possible.add(node)
            if possible.isdisjoint(undecided):
                break
            undecided = [node for node in undecided if node not in possible]
        for node, _ in self._nodes.values():
            shapes = (_without_impossible_parts(shape, possible) for shape in node.shapes)
            node.shapes = [shape for shape in shapes if shape]


def _values(branch: Sequence[Keywords], keyword: str) -> list[Any]:
    return [schema[keyword] for schema in branch if keyword in schema]


def _upper_limit(branch: Sequence[Keywords], keyword: str) -> int | None:
    return min((limit for limit in _values(branch, keyword) if limit < _MAX_LIMIT), default=None)


def _unions(schema: Keywords) -> list[list[Schema]]:
    """The lists of subschemas from each of which a value must fit one."""
    unions = [schema["anyOf"]] if "anyOf" in schema else []
    if "oneOf" in schema:
        # Branches that each just require a key mean "exactly one of these keys".
        choices = schema["oneOf"]
        if all(
            isinstance(each, dict) and each.keys() == {"required"} and len(each["required"]) == 1 for each in choices
        ):
            keys = [each["required"][0] for each in choices]
            if len(keys) <= MAX_COUNTED:
                choices = [{"required": [key], "properties": dict.fromkeys({*keys} - {key}, False)} for key in keys]
        unions.append(choices)
    for key, needed in schema.get("dependentRequired", {}).items():
        unions.append([{"required": [key, *needed]}, {"properties": {key: False}}])
    return unions


def _allowed_types(branch: Sequence[Keywords]) -> list[str] | None:
    """None if the schemas say nothing about any type."""
    stated = _values(branch, "type")
    if not stated:
        keywords = {keyword for schema in branch for keyword in schema}
        if any(name in FORMATS for name in _values(branch, "format")):
            keywords.add("pattern")
        return [name for name, own in _KEYWORDS_OF_TYPE.items() if keywords & own] or None
    allowed = set(TYPES)
    for names in stated:
        allowed &= {*names, "integer"} if "number" in names else set(names)
    if "number" in allowed:
        allowed.remove("integer")
    return [name for name in TYPES if name in allowed]


def _value_schemas(branch: Sequence[Keywords], name: str | None, matching: Sequence[Pattern]) -> list[Schema]:
    """The schemas for the value of a key, given its name if it is listed and the patterns that it matches."""
    result = []
    for schema in branch:
        own = [each for pattern, each in schema.get("patternProperties", {}).items() if pattern in matching]
        if name in schema.get("properties", ()):
            own.append(schema["properties"][name])
        result += own or [schema.get("additionalProperties", True)]
    return result


def _pattern_sets(patterns: Sequence[Pattern]) -> Iterator[tuple[Pattern, ...]]:
    """The sets of patterns that one key may match at once."""
    largest = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
    for size in range(largest + 1):
        yield from combinations(patterns, size)


def _without_impossible_parts(shape: Shape, possible: set[ValueNode]) -> Shape | None:
    """The shape with only parts that are `possible`. None if it cannot do without the others."""
    if isinstance(shape, ArrayShape):
        limits = [index for index, node in enumerate([*shape.prefix, shape.item]) if node not in possible]
        if shape.max_items is not None:
            limits.append(shape.max_items)
        choices = shape.distinct_choices
        if choices is not None:
            limits.append(len(choices))
        max_items = min(limits, default=None)
        if max_items is not None and max_items < shape.min_items:
            return None
        return ArrayShape(shape.prefix[:max_items], shape.item, shape.min_items, max_items, shape.unique)

    if isinstance(shape, ObjectShape):
        optional = {name: node for name, node in shape.optional.items() if node in possible}
        others = [(terminal, node) for terminal, node in shape.others if node in possible]
        if not possible.issuperset(shape.required.values()):
            return None
        if not others and len(shape.required) + len(optional) < shape.min_keys:
            return None
        if shape.max_keys is not None and shape.max_keys < max(shape.min_keys, len(shape.required)):
            return None
        return ObjectShape(shape.required, optional, others, shape.listed, shape.min_keys, shape.max_keys)
    return shape
