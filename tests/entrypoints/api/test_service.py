import json

import pytest
from websockets.sync.client import connect

from fixtures.samples import media_part, sound_file, tone, user
from fixtures.servers import serving_here
from moonlet.entrypoints.api.tenants import Tenants

OTHER_KEY = {"Authorization": "Bearer two"}


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni, api_key=["none", "two"], max_model_len=96) as server:
        yield server


def test_an_audio_id_opens_its_transcript_only_for_the_key_that_made_it(server, script):
    script(server.engine, "Hi.<|im_end|>")
    spoken = server.client.chat.completions.create(
        model="m", messages=user("Hi"), audio={"voice": "alloy", "format": "wav"}, modalities=["text", "audio"]
    )
    turn = {"role": "assistant", "audio": {"id": spoken.choices[0].message.audio.id}}
    body = {"messages": [*user("Hi"), turn, *user("And?")], "max_tokens": 1}
    refused = server.http.post("/v1/chat/completions", json=body, headers=OTHER_KEY)
    assert refused.json()["error"]["param"] == "messages[1].audio.id"
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200


def test_a_websockets_requests_carry_its_key(server, monkeypatch):
    requests = []
    replies = server.engine.replies
    monkeypatch.setattr(server.engine, "replies", lambda made: requests.extend(made) or replies(made))
    url = server.url.replace("http", "ws") + "/v1/realtime"
    with connect(url, subprotocols=["realtime", "openai-insecure-api-key.two"], proxy=None) as socket:
        response = {"output_modalities": ["text"], "max_output_tokens": 1}
        socket.send(json.dumps({"type": "response.create", "response": response}))
        while json.loads(socket.recv(30))["type"] != "response.done":
            pass
    assert {request.tenant for request in requests} == set(Tenants(["two"]).names)


def test_sound_that_overflows_the_context_is_a_full_context(server):
    sound = sound_file(tone(20))
    in_chat = server.chat(messages=user(media_part("audio", sound))).json()["error"]
    assert (in_chat["code"], in_chat["param"]) == ("context_length_exceeded", "messages")
