from fixtures import qwen
from fixtures.replies import chat_reply
from fixtures.samples import media_part, picture, user, video_file
from moonlet import LLM, SamplingParams
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import read_messages


def test_a_long_video_gets_smaller_frames_and_then_fewer(omni):
    part = media_part("video", video_file([picture(1024, 768)] * 12, 1, format="mp4", codec="h264", pixels="yuv420p"))
    for budget, tokens in (1500, 6 * 13 * 18), (300, 2 * 10 * 13):
        with LLM(omni, max_video_tokens=budget) as llm:
            prompt = llm._engine.prompt(Conversation(read_messages(user(part))))
        assert prompt.tokens.count(qwen.IDS["<|video_pad|>"]) == tokens


def test_reasoning_and_calls(omni, script):
    tools = [
        {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
    ]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
    with LLM(omni) as llm:
        script(llm._engine, f"<think>\nHm.\n</think>\n\nOn it.\n{call % 1}\n{call % 2}<|im_end|>")
        reply = chat_reply(llm, "Add", SamplingParams(max_tokens=200), tools=tools)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "On it.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", '{"a": 1}'), ("add", '{"a": 2}')]
