"""Grammars on a tokenizer of single bytes, without a model."""

import random

import numpy as np

from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat.grammar import Grammars
from moonlet.inputs.chat.markers import CALLS
from moonlet.inputs.chat.tokenizer import JsonTokenizer
from tests.support.miniatures import trained_tokenizer

CONTROL = ["<end>", "<tool_call>", "</tool_call>", *list(vars(CALLS["deepseek_v31"]).values())[:5]]
SIZE = 256 + len(CONTROL)
TOKENIZER = JsonTokenizer(trained_tokenizer(SIZE, CONTROL))
GRAMMARS = Grammars(TOKENIZER, SIZE, [0], 2**21)


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def answer_matcher(wanted):
    return GRAMMARS.answer(StructuredOutputsParams.from_dict(wanted, "format"))


def accepts(matcher, text):
    matcher, tokens = matcher.deep_copy(), TOKENIZER.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def written(matcher, seed):
    """What a model that chooses at random writes. It is fond of ending things."""
    matcher, choose, tokens = matcher.deep_copy(), random.Random(seed).choices, []
    closers = {0, *TOKENIZER.encode('"]},')}
    while not matcher.is_stopped():
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        tokens += choose(allowed, [100 if token in closers else 1 for token in allowed])
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
    return TOKENIZER.decode(token for token in tokens if token)
