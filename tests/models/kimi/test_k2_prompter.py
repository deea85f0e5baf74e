from fixtures import kimi
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import prompt_text
from moonlet import LLM

TOOLS = [
    {
        "type": "function",
        "function": {"name": "read-file", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
    }
]


def test_a_template_that_always_thinks_still_gives_its_answer_as_text(kimi_k2, script):
    with LLM(kimi_k2, chat_template=kimi.VL_TEMPLATE + "<think>") as llm:
        script(llm._engine, "Hm.</think>Four.<|im_end|>")
        reply = chat_reply(llm, "2 + 2?", chat_template_kwargs={"thinking": False})
    assert (reply.reasoning, reply.text) == ("Hm.", "Four.")


def test_ids_in_the_history_are_rewritten_and_stay_paired(k2):
    def turn(*ids, **fields):
        calls = [
            {"id": id, "type": "function", "function": {"name": "read-file", "arguments": '{"path":"é"}'}} for id in ids
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls} | fields

    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip("baa", "XYZ", strict=True)]
    history = [
        {"role": "user", "content": "Go"},
        turn("a", "b", reasoning="R"),
        *results[:2],
        turn("a", reasoning_content="S"),
        results[2],
    ]
    text = prompt_text(k2, chat_reply(k2, history, greedy(1), tools=TOOLS))
    assert text.startswith(
        "# Tools\n\n## functions\nnamespace functions {\ntype read-file = (_: {\n  path?: string\n}) => any;"
    )
    assert (
        '<think>R</think><|tool_call_begin|>functions.read-file:0 {"path":"é"}<|tool_call_begin|>functions.read-file:1'
        in text
    )
    for expected in (
        "[functions.read-file:1]X",
        "[functions.read-file:0]Y",
        "<think>S</think>",
        "[functions.read-file:2]Z",
    ):
        assert expected in text
