"""Grammars on a tokenizer of single bytes, without a model."""

import random

import numpy as np

from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat.events import CallArguments
from moonlet.inputs.chat.markers import CALLS, Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.structured.compiler import GrammarCompiler
from moonlet.inputs.chat.tokenizer import JsonTokenizer
from tests.support.miniatures import trained_tokenizer

CONTROL = ["<end>", "<tool_call>", "</tool_call>", *list(vars(CALLS["deepseek_v31"]).values())[:5]]
SIZE = 256 + len(CONTROL)
TOKENIZER = JsonTokenizer(trained_tokenizer(SIZE, CONTROL))
GRAMMARS = GrammarCompiler(TOKENIZER, SIZE, [0], 2**21)


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def text(length):
    return {"type": "string", "maxLength": length}


def whole(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


PLACE = record(city=text(8), code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"})
POINT = record(x=whole(-9, 9), y={"type": "number", "minimum": 0, "maximum": 1})
TOOL_SCHEMAS = {
    "get-time": None,
    "set_light": record(room={"enum": ["hall", "küche", 'the "den"']}, on={"type": "boolean"}),
    "search": record(["query"], limit=whole(1, 50), query=text(20)),
    "ping": record(),
    "book_table": record(guest=record(name=text(12), party=whole(1, 9)), day={"type": "string", "format": "date"}),
    "plot": record(points={"type": "array", "items": POINT, "minItems": 1, "maxItems": 3}),
    "ship": record(to={"$ref": "#/$defs/Place"}) | {"$defs": {"Place": PLACE}},
    "set_value": record(value={"anyOf": [text(6), whole(0, 99), {"type": "null"}]}, mode={"const": "safe"}),
    "pay": record(by={"oneOf": [record(kind={"const": "card"}, pin=whole(0, 9999)), record(kind={"const": "cash"})]}),
    "tag": record(pair={"type": "array", "prefixItems": [text(4), whole(0, 5)], "items": False, "minItems": 2}),
}


def answer_grammar(**structured_outputs):
    return GRAMMARS.answer(StructuredOutputsParams(**structured_outputs, param="format"))


def calls_grammar(parser_name, *tools, single=True, hold_arguments=True):
    return GRAMMARS.calls(CALLS[parser_name], tools, single, hold_arguments)


def accepts(grammar, text):
    matcher = grammar.new_matcher()
    tokens = TOKENIZER.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def written(grammar, seed, max_tokens=5000):
    """What a model that chooses at random writes. It is fond of ending things. None if it takes too long."""
    matcher = grammar.new_matcher()
    generator = random.Random(seed)
    weights = np.ones(SIZE)
    weights[[0, *TOKENIZER.encode('"]},')]] = 100
    end_of_value = TOKENIZER.encode("\n</parameter>\n")
    tokens = []
    while not matcher.is_stopped():
        if generator.random() < 0.3 and matcher.validate_tokens(end_of_value) == len(end_of_value):
            chosen = end_of_value
        else:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask)
            chosen = generator.choices(allowed.tolist(), weights[allowed].tolist())
        assert matcher.consume_tokens(chosen), matcher.get_error()
        tokens += chosen
        if len(tokens) > max_tokens:
            return None
    assert not matcher.is_error(), matcher.get_error()
    return TOKENIZER.decode(token for token in tokens if token)


def parsed_arguments(parser_name, grammar, text):
    """The JSON that a client gets for the text which follows the opener of a single call."""
    call_format = CALLS[parser_name]
    parser = Parser(Markers(calls=call_format), TOKENIZER, (), grammar.parameter_types)
    tokens = TOKENIZER.encode(call_format.openers[-1 if parser_name == "granite" else 0] + text)
    pieces = [piece for token in tokens for piece in parser.feed(token)] + parser.finish(complete=True)
    return "".join(piece.text for piece in pieces if isinstance(piece, CallArguments))
