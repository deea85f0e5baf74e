"""Writes the Lark grammar of all that follows the marker that opens a reply's calls."""

from collections.abc import Callable, Sequence

from moonlet.inputs.chat.markers import (
    Calls,
    GlmCalls,
    HarmonyCalls,
    LlamaCalls,
    MistralCalls,
    OpenedCalls,
    TaggedCalls,
    XmlCalls,
    XtmlCalls,
)
from moonlet.inputs.chat.structured.any_order import any_order
from moonlet.inputs.chat.structured.functions import FunctionSpec, any_arguments
from moonlet.inputs.chat.structured.input_grammar import CustomToolGrammar
from moonlet.inputs.chat.structured.json_rules import JsonRules, JsonStyle, json_text
from moonlet.inputs.chat.structured.lark import ANY_TEXT, RuleSet, all_of, any_of, literal
from moonlet.inputs.chat.structured.schemas import type_of
from moonlet.inputs.chat.structured.shapes import ConstantsShape, Leaf, ObjectShape, Shape, ValueNode

SpellMarker = Callable[[str], str]  # gives a marker in Lark, as its control token or as text


def call_grammar(
    call_format: Calls, functions: Sequence[FunctionSpec], spell: SpellMarker, single: bool, hold_arguments: bool
) -> str:
    """Without `hold_arguments`, only strict functions and custom tools are held to more than their names."""
    rules = RuleSet()
    writer: _JsonArguments | _XmlArguments = _JsonArguments(rules)
    if isinstance(call_format, XmlCalls):
        writer = _XmlArguments(rules)
    elif isinstance(call_format, GlmCalls):
        writer = _GlmArguments(rules, spell)
    elif isinstance(call_format, XtmlCalls):
        writer = _XtmlArguments(rules, spell)
    arguments = {}
    for function in functions:
        if function.input_grammar and function.input_grammar.can_be_embedded:
            arguments[function.name] = writer.custom_input(function.input_grammar)
        else:
            is_held = hold_arguments or function.must_fit
            arguments[function.name] = writer.arguments(function.arguments if is_held else any_arguments())

    match call_format:
        case TaggedCalls():
            start = _tagged_calls(call_format, arguments, spell, single)
        case XmlCalls():
            start = _xml_calls(rules, call_format, arguments, spell, single)
        case GlmCalls():
            call = rules.rule(any_of(f"{literal(name)} {rule}" for name, rule in arguments.items()))
            start = call if single else rf'{call} ("\n"? {spell(call_format.openers[0])} {call})*'
        case LlamaCalls():
            start = _llama_call(call_format, arguments)
        case MistralCalls() if _is_token("[ARGS]", spell):
            start = _named_calls(rules, call_format, arguments, spell, single)
        case HarmonyCalls():
            # The guide holds the header itself, and tells the grammar the name.
            start = any_of(f"{literal(name)} {spell('<|message|>')} {rule}" for name, rule in arguments.items())
        case XtmlCalls():
            start = _xtml_calls(rules, arguments, spell, single)
        case _:
            start = _json_calls(rules, call_format, arguments, spell, single)
    return rules.grammar(start)


def _tagged_calls(call_format: TaggedCalls, arguments: dict[str, str], spell: SpellMarker, single: bool) -> str:
    bodies = []
    for name, rule in arguments.items():
        head = f"{literal(f'functions.{name}:')} /[0-9]{{1,5}}/" if call_format.numbered else literal(name)
        if call_format.fenced:
            bodies.append(rf'"function" {spell(call_format.arguments)} {head} "\n```json\n" {rule} "\n```"')
        else:
            bodies.append(f"{head} {spell(call_format.arguments)} {rule}")
    call = f"({spell(call_format.call)} {any_of(bodies)} {spell(call_format.end_call)})"
    if call_format.fenced and not single:
        return rf'({call} "\n"?)+ {spell(call_format.end_section)}'
    return f"{call}{'' if single else '+'} {spell(call_format.end_section)}"


def _llama_call(call_format: LlamaCalls, arguments: dict[str, str]) -> str:
    """Llama 3 makes one call in a turn. The white space is there because a token may run on past a bare opener."""
    key = r'/[ \n]{0,8}"(parameters|arguments)": ?/'
    return any_of(
        f'{any_of(map(literal, call_format.bare_openers([name])))} {key} {rule} "}}"'
        for name, rule in arguments.items()
    )


def _named_calls(
    rules: RuleSet, call_format: MistralCalls, arguments: dict[str, str], spell: SpellMarker, single: bool
) -> str:
    call_id = f"({spell('[CALL_ID]')} /[0-9A-Za-z]{{9}}/)?" if _is_token("[CALL_ID]", spell) else ""
    call = rules.rule(any_of(f"{literal(name)} {call_id} {spell('[ARGS]')} {rule}" for name, rule in arguments.items()))
    return call if single else f"{call} ({spell(call_format.openers[0])} {call})*"


def _is_token(marker: str, spell: SpellMarker) -> bool:
    return spell(marker) != literal(marker)


def _json_calls(
    rules: RuleSet, call_format: OpenedCalls, arguments: dict[str, str], spell: SpellMarker, single: bool
) -> str:
    """The name comes first, whatever the model's habit: the arguments cannot be held to a schema before it is known."""
    bodies = [literal(f'{{"name": {literal(name)}, "arguments": ') + f" {rule}" for name, rule in arguments.items()]
    call = rules.rule(f'{any_of(bodies)} "}}"')
    if call_format.closer is None:
        more = "" if single else f'("," " "? {call})*'
        return rf'/[ \n]/? "[" {call} {more} "]"'
    block = rules.rule(rf'"\n"? {call} "\n"? {spell(call_format.closer)}')
    return block if single else rf'{block} ("\n"? {spell(call_format.openers[0])} {block})*'


def _xml_calls(
    rules: RuleSet, call_format: XmlCalls, arguments: dict[str, str], spell: SpellMarker, single: bool
) -> str:
    """Qwen3-Coder often leaves out the opener, and then sometimes the closer, so both are optional."""
    assert call_format.closer
    bodies = [literal(f"{call_format.bare_opener}{name}>\n") + f" {rule}" for name, rule in arguments.items()]
    block = rules.rule(rf'"\n"? {any_of(bodies)} ("\n"? {spell(call_format.closer)})?')
    return block if single else rf'{block} (("\n"? {spell(call_format.openers[0])})? {block})*'


def _xtml_calls(rules: RuleSet, arguments: dict[str, str], spell: SpellMarker, single: bool) -> str:
    """The calls are the last part of a message, so the grammar ends that too."""
    bodies = []
    for name, rule in arguments.items():
        start = literal(f'call tool="{XtmlCalls.attribute(name)}" index="')
        bodies.append(rf'{start} /[1-9][0-9]{{0,3}}"/ {spell(XtmlCalls.separator)} {rule}')
    call = rules.rule(f"{spell(XtmlCalls.open)} {any_of(bodies)}")
    return f"{call}{'' if single else '+'} {_xtml_closer('tools', spell)} {_xtml_closer('message', spell)}"


def _xtml_closer(element: str, spell: SpellMarker) -> str:
    return f"{spell(XtmlCalls.close)} {literal(element)} {spell(XtmlCalls.separator)}"


class _JsonArguments:
    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._json = JsonRules(rules, JsonStyle())

    def arguments(self, node: ValueNode) -> str:
        return self._json.rule(node.shapes)

    def custom_input(self, grammar: CustomToolGrammar) -> str:
        string = rf'"\"" {grammar.write(self._rules, in_json=True)} "\""'
        if grammar.is_terminal:
            string = self._rules.terminal(string)
        return self._rules.rule(rf'"{{" "\"input\"" /: ?/ {string} "}}"')


class _XmlArguments:
    """A string is bare text up to the closing tag, and any other value is JSON."""

    _closer = '"</function>"'
    _any_key = r"/[^<>\n]+/"
    _end_of_value = literal("\n</parameter>\n")
    _holds_end_of_value = r"/(?s:.*)\n<\/parameter>(?s:.*)/"

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._json = JsonRules(rules, JsonStyle())

    def arguments(self, node: ValueNode) -> str:
        choices = [self._parameters(shape) for shape in node.shapes if isinstance(shape, ObjectShape)]
        for shape in node.shapes:
            if isinstance(shape, ConstantsShape):
                choices += [self._parameters(_as_object_shape(value)) for value in shape.values]
        return any_of(choices)

    def custom_input(self, grammar: CustomToolGrammar) -> str:
        text = grammar.write(self._rules, in_json=False)
        value = self._bare_value(text) if grammar.is_terminal else f"{text} {self._end_of_value}"
        return self._rules.rule(f"{self._listed_key('input')} {value} {self._closer}")

    def _parameters(self, shape: ObjectShape) -> str:
        members = [
            (self._listed_key(key), self._value(node)) for key, node in (shape.required | shape.optional).items()
        ]
        others = []
        for terminal, node in shape.others:
            conditions = [terminal, self._any_key]
            if shape.listed:
                conditions.append("~" + any_of(literal(self._written_key(key)) for key in shape.listed))
            others.append(f"{self._other_key(all_of(conditions))} {self._value(node)}")
        return any_order(
            self._rules,
            members,
            len(shape.required),
            closer=self._closer,
            other=any_of(others) if others else None,
            at_least=shape.min_keys,
            at_most=shape.max_keys,
        )

    def _value(self, node: ValueNode) -> str:
        texts = []
        in_json: list[Shape] = []
        for shape in node.shapes:
            if isinstance(shape, ConstantsShape):
                texts += [literal(value if isinstance(value, str) else json_text(value)) for value in shape.values]
            elif isinstance(shape, Leaf) and shape.terminal:
                texts.append(shape.terminal)
            else:
                in_json.append(shape)
        if ANY_TEXT in texts:
            return self._any_text()
        choices = [self._bare_value(any_of(texts))] if texts else []
        if in_json:
            choices.append(f"{self._json.rule(in_json)} {self._end_of_value}")
        return any_of(choices)

    def _bare_value(self, text: str) -> str:
        """The reader ends a value at the first closing tag, so the text may not hold one."""
        return self._rules.terminal(f"{all_of([text, '~' + self._holds_end_of_value])} {self._end_of_value}")

    def _any_text(self) -> str:
        return self._rules.rule(f"{ANY_TEXT} {self._end_of_value}", "[lazy]")

    def _written_key(self, key: str) -> str:
        return key

    def _listed_key(self, key: str) -> str:
        return literal(f"<parameter={key}>\n")

    def _other_key(self, terminal: str) -> str:
        return self._rules.terminal(rf'"<parameter=" {terminal} ">\n"')


class _GlmArguments(_XmlArguments):
    """GLM's tags are control tokens, which cannot be a part of a terminal."""

    _holds_end_of_value = r"/(?s:.*)<\/arg_value>(?s:.*)/"

    def __init__(self, rules: RuleSet, spell: SpellMarker) -> None:
        super().__init__(rules)
        self._spell = spell
        self._closer = rf'"\n"? {spell("</tool_call>")}'
        self._end_of_value = spell("</arg_value>")

    def _bare_value(self, text: str) -> str:
        if not _is_token("</arg_value>", self._spell):
            return super()._bare_value(text)
        return f"{self._rules.terminal(all_of([text, '~' + self._holds_end_of_value]))} {self._end_of_value}"

    def _any_text(self) -> str:
        return self._bare_value(ANY_TEXT)

    def _listed_key(self, key: str) -> str:
        return self._other_key(literal(key))

    def _other_key(self, terminal: str) -> str:
        spell = self._spell
        key = self._rules.terminal(terminal)
        return rf'"\n"? {spell("<arg_key>")} {key} {spell("</arg_key>")} "\n"? {spell("<arg_value>")}'


class _XtmlArguments(_XmlArguments):
    """Kimi-K3 names each value's type in its tag. A value ends at a control token, so a string may hold any text."""

    _any_key = r'/([^"&]|&amp;|&quot;)+/'

    def __init__(self, rules: RuleSet, spell: SpellMarker) -> None:
        super().__init__(rules)
        self._spell = spell
        self._closer = _xtml_closer("call", spell)

    def custom_input(self, grammar: CustomToolGrammar) -> str:
        text = grammar.write(self._rules, in_json=False)
        value = self._typed("string", self._rules.terminal(text) if grammar.is_terminal else text)
        return self._rules.rule(f"{self._listed_key('input')} {value} {self._closer}")

    def _value(self, node: ValueNode) -> str:
        by_type: dict[str, list[Shape]] = {}
        for shape in node.shapes:
            for type, part in _split_by_type(shape):
                by_type.setdefault(type, []).append(part)
        choices = [
            self._typed(type, self._string(shapes) if type == "string" else self._json.rule(shapes))
            for type, shapes in by_type.items()
        ]
        return self._rules.rule(any_of(choices))

    def _string(self, shapes: Sequence[Shape]) -> str:
        texts = [shape.terminal for shape in shapes if isinstance(shape, Leaf) and shape.terminal]
        texts += [literal(value) for shape in shapes if isinstance(shape, ConstantsShape) for value in shape.values]
        return self._rules.terminal(any_of(texts))

    def _typed(self, type: str, value: str) -> str:
        """Returns what follows the key: the rest of its tag, the value and the closing tag."""
        rest_of_tag = literal(f'{type}"')
        return f"{rest_of_tag} {self._spell(XtmlCalls.separator)} {value} {_xtml_closer('argument', self._spell)}"

    def _written_key(self, key: str) -> str:
        return XtmlCalls.attribute(key)

    def _listed_key(self, key: str) -> str:
        return self._other_key(literal(self._written_key(key)))

    def _other_key(self, terminal: str) -> str:
        tag = self._rules.terminal(rf'"argument key=\"" {terminal} "\" type=\""')
        return f"{self._spell(XtmlCalls.open)} {tag}"


def _split_by_type(shape: Shape) -> list[tuple[str, Shape]]:
    """Returns shapes that together have the same values, each with its one JSON type."""
    if isinstance(shape, ConstantsShape):
        types = dict.fromkeys(map(type_of, shape.values))
        return [(type, ConstantsShape([each for each in shape.values if type_of(each) == type])) for type in types]
    if shape.type is not None:
        return [(shape.type, shape)]
    others = ("null", "boolean", "number", "array", "object")
    return [("string", Leaf("string", ANY_TEXT)), *((type, Leaf(type, schema={"type": type})) for type in others)]


def _as_object_shape(constant: dict[str, object]) -> ObjectShape:
    values = {key: ValueNode([ConstantsShape([value])]) for key, value in constant.items()}
    return ObjectShape(values, {}, [], list(values), 0, None)
