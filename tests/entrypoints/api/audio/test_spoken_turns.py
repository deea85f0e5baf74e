import time

import pytest

from fixtures.samples import user


@pytest.mark.parametrize("stream", [False, True])
def test_an_earlier_spoken_turn_by_its_id_until_it_expires(server, script, monkeypatch, stream):
    script(server.engine, "Good morning.<|im_end|>")
    audio = {"voice": "alloy", "format": "aac"}
    reply = server.client.chat.completions.create(model="m", messages=user("Hi"), audio=audio, stream=stream)
    if stream:
        deltas = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in reply]
        audio = {key: value for delta in deltas for key, value in delta.items() if value}
    else:
        audio = dict(reply.choices[0].message.audio)

    def follow(turn):
        messages = [*user("Hi"), {"role": "assistant"} | turn, *user("And?")]
        return server.chat(messages=messages, return_token_ids=True, max_tokens=1).json()

    wanted = follow({"content": "Good morning."})["prompt_token_ids"]
    assert follow({"audio": {"id": audio["id"]}})["prompt_token_ids"] == wanted
    assert follow({"audio": {"id": "other"}})["error"]["param"] == "messages[1].audio.id"
    assert audio["expires_at"] == pytest.approx(time.time() + 3600, abs=60)
    monkeypatch.setattr(time, "time", lambda: audio["expires_at"] + 1)
    assert "expired" in follow({"audio": {"id": audio["id"]}})["error"]["message"]
