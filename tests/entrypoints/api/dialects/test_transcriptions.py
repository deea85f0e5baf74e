import re

import numpy as np
import pytest
from openai.types.audio import TranscriptionVerbose

from moonlet.inputs.media.pauses import cut_at_pauses
from tests.support.samples import sound_file, tone
from tests.support.servers import serving_here
from tests.support.voice import silence, spoken


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni) as server:
        yield server


def recording(count, pause=1):
    return np.concatenate([silence(pause, 16000), spoken(rate=16000)] * count)


def transcribe(server, samples, **fields):
    return server.client.audio.transcriptions.create(model="whisper-1", file=sound_file(samples), **fields)


def test_a_short_recording(server, script):
    script(server.engine, "Good morning.<|im_end|>")
    request = {"model": "m", "file": ("a.mp3", sound_file(tone(1), format="mp3", codec="libmp3lame")), "language": "en"}
    create = server.client.audio.transcriptions.create
    assert create(**request).text == create(**request, response_format="text") == "Good morning."
    *deltas, done = create(**request, stream=True)
    assert "".join(delta.delta for delta in deltas) == done.text == "Good morning."


def test_each_phrase_gets_its_times(server, script):
    script(server.engine, "Hello.<|im_end|>")
    samples, period = recording(3), 1 + len(spoken(rate=16000)) / 16000
    got = transcribe(server, samples, response_format="verbose_json", language="en-GB")
    TranscriptionVerbose.model_validate(got.model_dump(), strict=True)
    assert (got.text, got.language, got.duration) == ("Hello. Hello. Hello.", "english", len(samples) / 16000)
    times = [time for segment in got.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([time for n in range(3) for time in (n * period + 1, (n + 1) * period)], abs=0.1)
    assert all(segment.no_speech_prob < 0.1 for segment in got.segments)
    for format, point in ("srt", ","), ("vtt", "."):
        cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\nHello.", transcribe(server, samples, response_format=format))
        assert [stamp for cue in cues for stamp in cue] == [f"{time:06.3f}".replace(".", point) for time in times]


def test_a_long_recording_is_its_pieces_in_order_whole_and_streamed(server):
    samples = np.concatenate([recording(8), spoken("And now for something else.", 16000), recording(12, 0.4)])
    fields = {"extra_body": {"max_completion_tokens": 5}}
    pieces = cut_at_pauses(samples / np.float32(32768), 16000, 30)
    wanted = [transcribe(server, samples[piece.span], **fields) for piece in pieces]
    whole = transcribe(server, samples, **fields)
    assert len(pieces) > 1 and whole.text.replace(" ", "") == "".join(each.text for each in wanted).replace(" ", "")
    assert whole.usage.total_tokens == sum(each.usage.total_tokens for each in wanted)
    *deltas, done = transcribe(server, samples, stream=True, **fields)
    assert "".join(delta.delta for delta in deltas) == done.text == whole.text


def test_chinese_pieces_join_without_spaces(server, script):
    script(server.engine, "你好。<|im_end|>")
    assert transcribe(server, recording(2), response_format="verbose_json").text == "你好。你好。"


def test_silence_is_not_shown_to_the_model(server):
    assert transcribe(server, silence(40, 16000)).usage.total_tokens == 0
    assert transcribe(server, silence(1, 16000), response_format="vtt") == "WEBVTT\n\n"
    assert [event.text for event in transcribe(server, silence(40, 16000), stream=True)] == [""]


def test_a_translation_asks_for_english(server, script, monkeypatch):
    script(server.engine, "Hello.<|im_end|>")
    asked, request = [], server.engine.request
    monkeypatch.setattr(server.engine, "request", lambda *given: asked.append(given[0]) or request(*given))
    assert server.client.audio.translations.create(model="m", file=sound_file(tone(1))).text == "Hello."
    assert "translation in English" in asked[0].messages[0].content[1]


@pytest.mark.parametrize("fields", [{}, {"response_format": "diarized_json"}, {"timestamp_granularities[]": "word"}])
def test_refusals(server, fields):
    response = server.http.post("/v1/audio/transcriptions", files={"file": b"junk"}, data=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *(fields or ["file"]))
