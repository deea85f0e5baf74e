import pytest

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ 1 }}"},
        {"use_beam_search": True},
        {"kv_transfer_params": {"a": 1}},
        {"n": 1000},
        {"modalities": ["text", "audio"]},
        {"tool_choice": "required"},
        {"guided_regex": "("},
        {"media_io_kwargs": {"image": {}}},
        {"continue_final_message": True, "add_generation_prompt": True},
    ],
    ids=str,
)
def test_refused_fields(server, fields):
    response = server.chat(messages=HI, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
