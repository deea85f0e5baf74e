import json
import re

import pytest

from fixtures.grammars import accepts, calls_grammar, parsed_arguments, record, tool, written
from moonlet import RequestError

# It has the features of the grammars that coding agents send: imports, aliases, and open-ended lines.
PATCH = r"""
start: "BEGIN" LF edit+ "END" LF?  // a comment
edit: "File: " /(.+)/ LF line* -> change
    | "Drop: " NAME LF
line: ("+" | "-") /(.*)/ LF
NAME: ("a".."c" | DIGIT)~1..2

%import common.LF
%import common.DIGIT
"""
GRAMMARS = {
    "patch": ("lark", PATCH, 'BEGIN\nFile: é.py\n+\tprint("a\\n<b>")\n-\nDrop: a1\nEND\n', "BEGIN\nFile: a\nx\nEND"),
    "any source": ("lark", "start: SOURCE\nSOURCE: /[\\s\\S]+/", 'a\n<b>\n"c"', ""),
    "recursive": ("lark", 'start: "(" start* ")" | "\\"x\\""i\n%ignore " "', '( "X" (()) )', "(()"),
    "regex": ("regex", r'^\d+/"[a-z]*"$', '12/"ab"', "12/ab"),
}


def custom(syntax, definition):
    return tool(record(input={"type": "string"}), input_grammar={"syntax": syntax, "definition": definition})


def call(call_format, text):
    if call_format == "qwen3_coder":
        return f"\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"
    return f'{{"name": "f", "arguments": {json.dumps({"input": text}, ensure_ascii=False)}}}</tool_call>'


@pytest.mark.parametrize("call_format", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(("syntax", "definition", "valid", "invalid"), GRAMMARS.values(), ids=GRAMMARS)
def test_a_call_is_held_to_the_grammar(call_format, syntax, definition, valid, invalid):
    grammar = calls_grammar(call_format, custom(syntax, definition), hold_arguments=False)
    assert accepts(grammar, call(call_format, valid)) and not accepts(grammar, call(call_format, invalid))
    grammar.functions["f"].check(parsed_arguments(call_format, grammar, call(call_format, valid)))


@pytest.mark.parametrize("call_format", ["hermes", "qwen3_coder"])
def test_whatever_is_written_decodes_to_a_text_of_the_grammar(call_format):
    grammar = calls_grammar(call_format, custom("lark", 'start: (/[a"\\\\]{1,2}/ "\\n" | /[^a]/ "\\t") ~ 2'))
    for seed in range(10):
        text = json.loads(parsed_arguments(call_format, grammar, written(grammar, seed)))["input"]
        assert re.fullmatch(r'([a"\\]{1,2}\n|[^a]\t){2}', text)


def test_a_grammar_that_cannot_stand_in_a_string_is_checked_when_the_call_ends():
    grammar = calls_grammar("hermes", custom("lark", 'start: "(" start ")" | "#" /.*/ "\\n"'))
    assert accepts(grammar, call("hermes", "(#a\n)"))
    grammar.functions["f"].check(json.dumps({"input": "(#a\n)"}))
    with pytest.raises(RequestError, match="does not fit the grammar"):
        grammar.functions["f"].check(json.dumps({"input": "(#a\n"}))


@pytest.mark.parametrize("definition", ["start: missing", 'rule: "a"', 'start: "a', "start: /(/", "start: <end>"])
def test_a_faulty_grammar_is_refused(definition):
    with pytest.raises(RequestError, match=r"^tools: the grammar of a custom tool"):
        calls_grammar("hermes", custom("lark", definition))
