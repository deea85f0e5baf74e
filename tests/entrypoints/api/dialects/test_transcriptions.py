import re

import numpy as np
import pytest
from openai.types.audio import TranscriptionTextDeltaEvent, TranscriptionVerbose, TranslationCreateParams
from openai.types.audio.transcription_create_params import TranscriptionCreateParamsStreaming

from fixtures.samples import sound_file, tone
from fixtures.servers import serving_here
from fixtures.voice import at_level, field_paths, noise, silence, spoken
from moonlet.entrypoints.api.dialects.transcriptions import TranscriptionRequest, TranscriptionTranslator
from moonlet.inputs.media.pauses import cut_at_pauses


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni) as server:
        yield server


def recording(count, pause=1):
    return np.concatenate([silence(pause, 16000), spoken(rate=16000)] * count)


def transcribe(server, samples, **fields):
    return server.client.audio.transcriptions.create(model="whisper-1", file=sound_file(samples), **fields)


def post(server, file, route="transcriptions", **fields):
    return server.http.post(f"/v1/audio/{route}", files={"file": file}, data=fields)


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


@pytest.mark.parametrize("seconds", [0.05, 3, 40])
@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_silence_is_empty_in_every_format(server, route, seconds):
    for samples in silence(seconds, 16000), noise("pink", seconds, -50):
        file = sound_file(samples)
        for format, wanted in ("text", ""), ("srt", ""), ("vtt", "WEBVTT\n\n"):
            assert post(server, file, route, response_format=format).text == wanted
        plain = post(server, file, route).json()
        assert (plain["text"], plain["usage"]["total_tokens"]) == ("", 0)
        verbose = post(server, file, route, response_format="verbose_json").json()
        assert (verbose["text"], verbose["segments"]) == ("", [])
        assert post(server, file, route, stream=True).text.startswith('data: {"type":"transcript.text.done","text":""')


def test_quiet_speech_is_transcribed(server, script):
    script(server.engine, "Hello.<|im_end|>")
    samples = at_level(recording(1), -60)
    assert transcribe(server, samples).text == "Hello."
    assert transcribe(server, samples, response_format="verbose_json").text == "Hello."


def test_a_model_that_loops_gets_64_tokens_and_20_for_each_second(server, script):
    script(server.engine, "on and on")
    samples = spoken(rate=16000)[:16000]
    assert transcribe(server, samples).usage.output_tokens == 84
    assert list(transcribe(server, samples, stream=True))[-1].usage.output_tokens == 84
    assert len(transcribe(server, samples, response_format="verbose_json").segments[0].tokens) == 84
    assert post(server, sound_file(samples), "translations").json()["usage"]["output_tokens"] == 84
    assert transcribe(server, samples, extra_body={"max_completion_tokens": 90}).usage.output_tokens == 90


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("translations", {}, "translation in English"),
        ("translations", {"language": "fr", "to_language": "de"}, "French speech and produce a translation in German"),
        ("transcriptions", {"to_language": "de"}, "translation in German"),
        ("transcriptions", {"language": "de", "to_language": "de"}, "Transcribe the German audio"),
        ("transcriptions", {"languages[]": ["fr", "de"]}, "the French or German audio"),
        ("transcriptions", {"language": "sw"}, "code is sw"),
        (
            "transcriptions",
            {"keywords[]": ["Ada", "Bo"], "hotwords": "Cy", "prompt": "Dee"},
            "Ada, Bo, Cy. Context: Dee",
        ),
    ],
)
def test_hints_reach_the_model(server, monkeypatch, route, fields, words):
    asked, request = [], server.engine.request
    monkeypatch.setattr(server.engine, "request", lambda *given: asked.append(given[0]) or request(*given))
    assert post(server, sound_file(tone(0.3)), route, max_completion_tokens=1, **fields).status_code == 200
    assert words in asked[0].messages[0].content[1]


def test_logprobs_are_included_whole_and_streamed(server, script):
    script(server.engine, "Good morning.<|im_end|>")
    whole = transcribe(server, tone(0.3), include=["logprobs"])
    assert "".join(each.token for each in whole.logprobs).startswith("Good morning.")
    assert len(whole.logprobs) == whole.usage.output_tokens and all(each.logprob <= 0 for each in whole.logprobs)
    *deltas, done = transcribe(server, tone(0.3), include=["logprobs"], stream=True)
    assert "".join(each.token for delta in deltas for each in delta.logprobs).startswith("Good morning.")
    assert [each.token for each in done.logprobs] == [each.token for each in whole.logprobs]


def test_lists_and_objects_of_sampling_fields_survive_the_form(server, script):
    script(server.engine, "Good morning.<|im_end|>")
    assert transcribe(server, tone(0.3), extra_body={"stop": [" m", "x"]}).text == "Good"
    assert transcribe(server, tone(0.3), extra_body={"structured_outputs": {"choice": ["No"]}}).text == "No"


def test_a_silent_stream_is_kept_alive_by_an_event_that_adds_nothing(server):
    translator = TranscriptionTranslator(TranscriptionRequest(file=b""), server.engine.tokenizer)
    assert TranscriptionTextDeltaEvent.model_validate_json(translator.keep_alive().removeprefix("data: ")).delta == ""


def test_every_field_of_the_sdk_is_declared():
    for params in TranscriptionCreateParamsStreaming, TranslationCreateParams:
        assert {path.partition(".")[0] for path in field_paths(params)} <= TranscriptionRequest.model_fields.keys()


def test_neutral_values_are_accepted(server):
    neutral = {"n": 1, "use_beam_search": False, "length_penalty": 1.0, "stream_continuous_usage_stats": False}
    for strategy in "auto", {"type": "server_vad"}:
        fields = {"chunking_strategy": strategy, "timestamp_granularities": ["segment"], "extra_body": neutral}
        assert transcribe(server, silence(1, 16000), **fields).text == ""


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "file"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": ["word", "segment"]}, "timestamp_granularities"),
        ({"timestamp_granularities": "word"}, "timestamp_granularities"),
        ({"chunking_strategy[type]": "server_vad", "chunking_strategy[threshold]": 0.9}, "chunking_strategy"),
        ({"known_speaker_names[]": "Ada"}, "known_speaker_names"),
        ({"known_speaker_references[]": "data:,"}, "known_speaker_references"),
        ({"include[]": "logprobs", "response_format": "text"}, "include"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"n": 2}, "n"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"vllm_xargs[a]": 1}, "vllm_xargs"),
        ({"stream_continuous_usage_stats": True}, "stream_continuous_usage_stats"),
    ],
)
def test_refusals(server, fields, param):
    response = post(server, b"junk", **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_prompt_that_fills_the_context_is_named(server):
    error = post(server, sound_file(tone(0.3)), prompt="q " * server.engine.memory.context_length).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
