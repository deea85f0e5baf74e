import pytest

from moonlet import RequestError
from moonlet.inputs.chat.conversation import Message
from moonlet.inputs.chat.messages import read_messages

TEXT = {"type": "text", "text": "Four."}


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, TEXT]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, TEXT]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "output_text", "text": "Four."}]},
        {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "think", "think": "Hm."}, TEXT]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, TEXT], "reasoning_content": "Hm."},
        {"content": "Four.", "thinking": "Hm."},
        {"content": "Four.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
    ],
)
def test_every_spelling_of_a_past_turns_reasoning(fields):
    [message] = read_messages([{"role": "assistant"} | fields])
    assert (message.reasoning, message.content) == ("Hm.", "Four.")


def test_a_turn_may_hold_nothing_but_reasoning():
    [message] = read_messages([{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}])
    assert message == Message("assistant", "", reasoning="Hm.", tool_calls=[])


@pytest.mark.parametrize(("role", "thinking"), [("user", "Hm."), ("assistant", 5)])
def test_reasoning_that_is_misplaced_or_not_text_is_refused(role, thinking):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\]"):
        read_messages([{"role": role, "content": [{"type": "thinking", "thinking": thinking}]}])
