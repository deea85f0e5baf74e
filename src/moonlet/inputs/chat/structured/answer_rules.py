"""Writes the grammar of an answer in each of the formats of `structured_outputs`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat.markup import alternatives
from moonlet.inputs.chat.structured.checks import Check, check_json, parse_json
from moonlet.inputs.chat.structured.json_rules import JsonRules, JsonStyle
from moonlet.inputs.chat.structured.lark import ANY_TEXT, RuleSet, TextMatcher, all_of, any_of, literal, regex_literal
from moonlet.inputs.chat.structured.schemas import Schema, WorkLimit, standardize
from moonlet.inputs.chat.structured.shapes import find_shapes
from moonlet.inputs.chat.tokenizer import Tokenizer

# Whitespace is bounded, so that a model at a high temperature cannot loop on it.
_WHITESPACE = r" |\n[ \t]{0,24}"
_SUBJECT = "the model's output"


class _Tag(NamedTuple):
    begin: str
    schema: Schema
    end: str


def answer_grammar(params: StructuredOutputsParams, tokenizer: Tokenizer, limit: WorkLimit) -> tuple[str, Check | None]:
    """The grammar, and the check of a finished answer if it needs one. A faulty format raises `ValueError`."""
    from llguidance import grammar_from

    if params.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}", None
    if params.regex is not None:
        return grammar_from("regex", params.regex), None
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar), None
    if params.structural_tag is not None:
        return _tags_grammar(params, tokenizer, limit)
    return _json_grammar(params, limit)


def _json_grammar(params: StructuredOutputsParams, limit: WorkLimit) -> tuple[str, Check | None]:
    given = {"type": "object"} if params.json is None else _json_object(params.json, "a schema")
    schema = standardize(given, strict=True, limit=limit)
    root = find_shapes([schema], strict=True, limit=limit, close_all=params.disable_additional_properties)

    whitespace = _whitespace(params, _WHITESPACE)
    # The order of required keys is the author's way to have, say, reasons written before a verdict.
    style = JsonStyle(",", ":", whitespace, required_in_order=True)
    rules = RuleSet()
    if whitespace:
        rules.lines += ['%llguidance {"ignore_once": true}', f"%ignore {regex_literal(whitespace)}"]
    grammar = rules.grammar(JsonRules(rules, style).rule(root.shapes))

    def check(text: str) -> None:
        check_json(parse_json(text, _SUBJECT, params.param), schema, _SUBJECT, params.param)

    return grammar, None if params.json is None else check


def _whitespace(params: StructuredOutputsParams, default: str) -> str | None:
    """The regex for what may stand between the tokens of JSON. None if nothing may."""
    pattern = params.whitespace_pattern
    if params.disable_any_whitespace or pattern == "":
        return None
    if pattern is None:
        return default
    try:
        other_text = TextMatcher.of_terminal(all_of([regex_literal(pattern), r"/(?s:.*\S.*)/"]))
    except ValueError as error:
        raise ValueError(f"whitespace_pattern is faulty: {error}") from None
    if not other_text.is_empty:
        raise ValueError("whitespace_pattern may match only whitespace")
    # Unicode has many more spaces than JSON allows.
    return pattern.replace(r"\s", r"[ \t\r\n]")


def _tags_grammar(params: StructuredOutputsParams, tokenizer: Tokenizer, limit: WorkLimit) -> tuple[str, Check]:
    """The text is free, but wherever a trigger appears in it, one of the tags must follow."""
    tags, triggers = _read_tags(_json_object(params.structural_tag, "structural_tag"), limit)
    whitespace = _whitespace(params, " ")
    gap = f"({whitespace})?" if whitespace else ""
    rules = RuleSet()
    json_rules = JsonRules(rules, JsonStyle(f",{gap}", f":{gap}", required_in_order=True))
    split_at_control = alternatives(tokenizer.control).split

    def spell(text: str) -> str:
        pieces = [piece for piece in split_at_control(text) if piece]
        if any(tokenizer.control.get(piece) in tokenizer.special for piece in pieces):
            raise ValueError("structural_tag cannot hold special tokens, which replies leave out")
        return " ".join(f"<[{tokenizer.control[p]}]>" if p in tokenizer.control else literal(p) for p in pieces)

    free_text = rules.terminal(ANY_TEXT)
    choices = []
    for tag in tags:
        trigger = next((trigger for trigger in triggers if tag.begin.startswith(trigger)), None)
        if trigger is None:
            raise ValueError("each `begin` of structural_tag must start with one of the triggers")
        opening = next(filter(None, split_at_control(trigger)))
        if opening in tokenizer.control:
            head = f"{free_text} {spell(opening)}"
        else:
            head = rules.rule(f"{free_text} {literal(opening)}", "[lazy]")
        root = find_shapes([tag.schema], strict=True, limit=limit, close_all=params.disable_additional_properties)
        choices.append(f"{head} {spell(tag.begin[len(opening) :])} {json_rules.rule(root.shapes)} {spell(tag.end)}")

    def check(text: str) -> None:
        schemas = {tag.begin: tag.schema for tag in tags}
        begins = alternatives(schemas)
        while found := begins.search(text):
            text = text[found.end() :]
            check_json(parse_json(text, _SUBJECT, params.param), schemas[found[0]], _SUBJECT, params.param)
            text = text.lstrip()
            text = text[json.JSONDecoder().raw_decode(text)[1] :]

    return rules.grammar(f"{any_of(choices)}* {free_text}"), check


def _read_tags(given: dict[str, Any], limit: WorkLimit) -> tuple[list[_Tag], list[str]]:
    """Reads either of vLLM's forms: `structures` with `triggers`, or a `format` of the type `triggered_tags`."""
    match given:
        case {"structures": list(entries), "triggers": list(triggers)}:
            pass
        case {"format": {"type": "triggered_tags", "tags": list(entries), "triggers": list(triggers), **options}}:
            if any(options.values()):
                raise ValueError(f"structural_tag does not support {', '.join(map(str, options))}")
        case _:
            raise ValueError("structural_tag needs `structures` and `triggers`, or a `format` of type triggered_tags")

    tags = []
    for entry in entries:
        match entry:
            case {"begin": str(begin), "end": str(end), "schema": dict() | bool() as schema}:
                tags.append(_Tag(begin, standardize(schema, strict=True, limit=limit), end))
            case {
                "begin": str(begin),
                "end": str(end),
                "content": {"type": "json_schema", "json_schema": dict() | bool() as schema, **options},
            } if options.get("style", "json") == "json":
                tags.append(_Tag(begin, standardize(schema, strict=True, limit=limit), end))
            case _:
                raise ValueError("each tag of structural_tag needs a `begin`, a JSON schema and an `end`")
    if not tags or not all(isinstance(trigger, str) and trigger for trigger in triggers):
        raise ValueError("structural_tag needs at least one tag, and triggers that are text")
    if len({tag.begin for tag in tags}) < len(tags):
        raise ValueError("the tags of structural_tag must begin differently")
    return tags, triggers


def _json_object(given: str | Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    # Going through text turns a Python caller's tuples into lists.
    value = json.loads(given if isinstance(given, str) else json.dumps(given))
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object")
    return value
