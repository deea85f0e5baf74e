import base64
import json

import numpy as np
import pytest
from openai.types.audio import SpeechCreateParams

from fixtures.samples import user
from fixtures.voice import field_paths
from moonlet.entrypoints.api.audio.speech import SpeechRequest, passages
from moonlet.inputs.media.audio import decode_audio

TEXT = "Good morning."


def speak(server, text=TEXT, **fields):
    body = {"model": "tts-1", "voice": "ethan", "response_format": "pcm", "extra_body": {"temperature": 0}} | fields
    return server.client.audio.speech.create(input=text, **body)


def test_given_text_sounds_as_it_does_in_an_answer_and_the_text_decoder_rests(server, script, monkeypatch):
    script(server.engine, TEXT + "<|im_end|>")
    reply = server.chat(messages=user("Cheerfully."), audio={"format": "pcm16"}, temperature=0).json()
    monkeypatch.setattr(server.engine.client.core.text, "add", None)
    sound = speak(server, instructions="Cheerfully.").content
    assert sound == base64.b64decode(reply["choices"][0]["message"]["audio"]["data"]) != b""


@pytest.mark.parametrize(
    ("format", "type"), [("wav", "wav"), ("flac", "flac"), ("mp3", "mpeg"), ("opus", "ogg"), ("aac", "aac")]
)
def test_each_format_plain_and_as_events(server, format, type):
    wanted = np.frombuffer(speak(server).content, "<i2") / 32768
    response = speak(server, response_format=format).response
    assert response.headers["content-type"] == f"audio/{type}"
    lines = speak(server, response_format=format, stream_format="sse").text.split("\n\n")
    *deltas, done = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
    assert done["type"] == "speech.audio.done" and {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    for data in response.content, b"".join(base64.b64decode(delta["audio"]) for delta in deltas):
        got = decode_audio(data, 24000)
        if format in ("wav", "flac"):
            assert np.array_equal(got, wanted)
        else:
            assert 0 <= len(got) - len(wanted) < 2100 and 0.3 < got.std() / wanted.std() < 1.2


def test_openais_voices_stand_for_the_models(server):
    sounds = [speak(server, voice=voice).content for voice in ("Chelsie", "marin", {"id": "ethan"}, "verse")]
    assert sounds[0] == sounds[1] != sounds[2] == sounds[3]


def test_long_text_is_spoken_a_passage_at_a_time(server):
    first, second = "One two. " * 33, "Three four. " * 20
    whole = speak(server, first + second).content
    assert whole == speak(server, first).content + speak(server, second).content
    assert len(speak(server, first + second, speed=0.5).content) == pytest.approx(2 * len(whole), rel=0.2)


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("Pi is 3.14, I think. " * 20, [293, 125]),
        ("你好，世界。" * 60, [300, 60]),
        ("and so, on " * 30, [293, 35]),
        ("word " * 70, [299, 49]),
        ("x" * 601, [300, 300, 1]),
        (" \n ", []),
    ],
    ids=["sentences", "chinese", "clauses", "words", "letters", "nothing"],
)
def test_passages_end_at_the_best_break(text, lengths):
    assert [len(passage) for passage in passages(text)] == lengths
    assert "".join("".join(passages(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "fields",
    [
        *({"input": " "}, {"input": "x" * 4097}, {"voice": "x"}, {"speed": 5}, {"response_format": "ogg"}),
        *({"ref_audio": "data:,"}, {"task_type": "Base"}, {"language": "German"}, {"max_new_tokens": 9}, {"top_k": 5}),
        {"temperature": 0.5},
    ],
)
def test_refusals(server, fields):
    response = server.http.post("/v1/audio/speech", json={"input": TEXT} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_every_field_of_the_sdk_is_declared():
    assert field_paths(SpeechCreateParams) - field_paths(SpeechRequest) == {"voice.id"}  # which is read as the name
