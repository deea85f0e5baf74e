"""Writes the Lark grammar of all that follows the marker that opens a reply's calls."""

from collections.abc import Callable, Sequence

from moonlet.inputs.chat.markers import Calls, JsonCalls, TaggedCalls, XmlCalls
from moonlet.inputs.chat.structured.any_order import any_order
from moonlet.inputs.chat.structured.functions import FunctionSpec, any_arguments
from moonlet.inputs.chat.structured.input_grammar import CustomToolGrammar
from moonlet.inputs.chat.structured.json_rules import JsonRules, JsonStyle, json_text
from moonlet.inputs.chat.structured.lark import ANY_TEXT, RuleSet, all_of, any_of, literal
from moonlet.inputs.chat.structured.shapes import ConstantsShape, Leaf, ObjectShape, Shape, ValueNode

SpellMarker = Callable[[str], str]  # gives a marker in Lark, as its control token or as text

_END_OF_VALUE = literal("\n</parameter>\n")
_HOLDS_END_OF_VALUE = r"/(?s:.*)\n<\/parameter>(?s:.*)/"


def call_grammar(
    call_format: Calls, functions: Sequence[FunctionSpec], spell: SpellMarker, single: bool, hold_arguments: bool
) -> str:
    """Without `hold_arguments`, only strict functions and custom tools are held to more than their names."""
    rules = RuleSet()
    writer = _XmlArguments(rules) if isinstance(call_format, XmlCalls) else _JsonArguments(rules)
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
        case JsonCalls():
            start = _json_calls(rules, call_format, arguments, spell, single)
        case XmlCalls():
            start = _xml_calls(rules, call_format, arguments, spell, single)
    return rules.grammar(start)


def _tagged_calls(call_format: TaggedCalls, arguments: dict[str, str], spell: SpellMarker, single: bool) -> str:
    bodies = []
    for name, rule in arguments.items():
        head = f"{literal(f'functions.{name}:')} /[0-9]{{1,5}}/" if call_format.numbered else literal(name)
        bodies.append(f"{head} {spell(call_format.arguments)} {rule}")
    call = f"({spell(call_format.call)} {any_of(bodies)} {spell(call_format.end_call)})"
    return f"{call}{'' if single else '+'} {spell(call_format.end_section)}"


def _json_calls(
    rules: RuleSet, call_format: JsonCalls, arguments: dict[str, str], spell: SpellMarker, single: bool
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
    bodies = [literal(f"{call_format.bare_opener}{name}>\n") + f" {rule}" for name, rule in arguments.items()]
    block = rules.rule(rf'"\n"? {any_of(bodies)} ("\n"? {spell(call_format.closer)})?')
    return block if single else rf'{block} (("\n"? {spell(call_format.openers[0])})? {block})*'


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
        value = self._bare_value(text) if grammar.is_terminal else f"{text} {_END_OF_VALUE}"
        return self._rules.rule(f'{_parameter_tag("input")} {value} "</function>"')

    def _parameters(self, shape: ObjectShape) -> str:
        members = [(_parameter_tag(key), self._value(node)) for key, node in (shape.required | shape.optional).items()]
        others = []
        for terminal, node in shape.others:
            conditions = [terminal, r"/[^<>\n]+/"]
            if shape.listed:
                conditions.append("~" + any_of(map(literal, shape.listed)))
            tag = self._rules.terminal(rf'"<parameter=" {all_of(conditions)} ">\n"')
            others.append(f"{tag} {self._value(node)}")
        return any_order(
            self._rules,
            members,
            len(shape.required),
            closer='"</function>"',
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
            return self._rules.rule(f"{ANY_TEXT} {_END_OF_VALUE}", "[lazy]")
        choices = [self._bare_value(any_of(texts))] if texts else []
        if in_json:
            choices.append(f"{self._json.rule(in_json)} {_END_OF_VALUE}")
        return any_of(choices)

    def _bare_value(self, text: str) -> str:
        """The reader ends a value at the first closing tag, so the text may not hold one."""
        return self._rules.terminal(f"{all_of([text, '~' + _HOLDS_END_OF_VALUE])} {_END_OF_VALUE}")


def _parameter_tag(key: str) -> str:
    return literal(f"<parameter={key}>\n")


def _as_object_shape(constant: dict[str, object]) -> ObjectShape:
    values = {key: ValueNode([ConstantsShape([value])]) for key, value in constant.items()}
    return ObjectShape(values, {}, [], list(values), 0, None)
