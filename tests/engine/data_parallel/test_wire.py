import json
import math
import pickle
import socket

import numpy as np
import pytest

from moonlet import EngineError, SamplingParams
from moonlet.common.sampling import Logprobs
from moonlet.engine.data_parallel.wire import Wire, decode, encode
from moonlet.engine.messages import Abort, Add, Outputs, Prefilled, ResetPrefixCache, Say, Sound, Steer
from moonlet.inputs.chat.events import Audio
from moonlet.inputs.chat.guide import Allowed
from moonlet.inputs.prompt import MediaItem, Prompt, Span
from moonlet.weights.tiers import Traffic


def test_all_that_a_core_says_arrives_as_it_was(llm):
    score = Logprobs(-math.inf, 2, ((7, -0.1),))
    sounds = {5: Sound(Audio(b"\n\0", 24000), False), 6: Sound(Audio(b"", 24000), True)}
    [(info, stats)] = llm._engine.cores
    stats = stats._replace(experts={"disk": Traffic(1, 2)})
    outputs = Outputs({2**40: 1}, {3: score}, {3: Prefilled(16, [score], 0.5)}, {3}, sounds, {}, stats)
    plain = [outputs, info, llm._engine.settings, Abort(()), Say(1, [2], True), Steer(1, None), "\ud800", None]
    assert decode(encode(plain)) == plain
    error, reset = decode(encode([EngineError("Why"), ResetPrefixCache(True)]))
    assert (type(error), str(error), type(reset)) == (EngineError, "Why", ResetPrefixCache)


def test_a_request_arrives_with_its_rules_and_one_copy_of_its_media(llm):
    item = MediaItem.of("image", np.random.default_rng(0).random((100, 200), np.float32).T, 9)
    prompt = Prompt([40] * 9, [Span(1, 3, item), Span(5, 7, item, 2)], np.ones((9, 3), np.float32))
    request = llm._engine.request(prompt, SamplingParams(logit_bias={4: 2}, bad_words=["the name"], stop=["x"]))
    data = encode(sent := Add(range(2**32, 2**32 + 1), request, [Allowed(mask=b"\xff", forced=[1])]))
    ids, got, allowed = decode(data)
    assert (ids, allowed, got.params, got.stop_tokens) == (sent.ids, sent.allowed, request.params, request.stop_tokens)
    assert got.rules.trie == request.rules.trie and got.rules._biases.tolist() == [2]
    assert np.array_equal(got.prompt.spans[1].item.data, item.data) and len(data) < 1.1 * item.data.nbytes


def framed(data):
    return len(data).to_bytes(8, "little") + data


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        framed(pickle.dumps(Abort([1]))),
        framed(json.dumps(["", [["Path", {}]], []]).encode() + b"\n"),
        framed(encode(Abort([1])))[:-1],
    ],
    ids=["another protocol", "a pickle", "an unlisted class", "cut off"],
)
def test_anything_else_ends_the_connection(data):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as caller:
            caller.sendall(data)
        with listener.accept()[0] as connection, pytest.raises(ConnectionError):
            Wire(connection).recv()
