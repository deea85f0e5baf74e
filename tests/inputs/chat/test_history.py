import pytest

from moonlet.inputs.chat.conversation import Message, ToolCall
from moonlet.inputs.chat.history import in_call_order


def turn(*ids):
    return Message("assistant", "calls", tool_calls=[ToolCall(id, f"f{n}", "{}") for n, id in enumerate(ids)])


def result(id, text, name=None):
    return Message("tool", text, tool_call_id=id, name=name)


@pytest.mark.parametrize(
    ("messages", "texts"),
    [
        ([turn("a", "b", "c"), result("c", "3"), result("a", "1"), result("b", "2")], "calls 1 2 3"),
        ([turn("a", "b"), result("b", "2"), Message("user", "look"), result("a", "1")], "calls 1 look 2"),
        ([turn("a", "b"), result("b", "2"), turn("b", "a"), result("a", "4"), result("b", "3")], "calls 2 calls 3 4"),
        ([turn("a", "a"), result("a", "1"), result("a", "2")], "calls 1 2"),
        ([turn("", ""), result(None, "1"), result(None, "2")], "calls 1 2"),
        ([turn("", ""), result(None, "2", "f1"), result(None, "1", "f0")], "calls 1 2"),
        ([turn("a"), turn("b"), result("b", "2"), result("a", "1")], "calls calls 1 2"),
        ([turn("a", "b"), result("y", "2"), result("x", "1")], "calls 2 1"),
    ],
    ids=["shuffled", "around a user", "ids reused", "one id", "no ids", "by name", "a turn each", "unknown ids"],
)
def test_results_follow_the_order_of_their_calls(messages, texts):
    assert " ".join(message.content for message in in_call_order(messages)) == texts
