import base64
import uuid

import numpy as np
import pytest

from fixtures.samples import media_part, sound_file, user
from fixtures.voice import MANUAL, calling, noise, of_type, said, silence, sound_of, spoken, turn
from fixtures.waiting import eventually
from moonlet.inputs.media.sound_files import SoundWriter, from_g711
from moonlet.worker.worker import Worker

LONG = "Stop! I would like to book a table for four people, tomorrow evening at eight, near the window."
LISTENING = {"type": "server_vad", "create_response": False}
IMPATIENT = LISTENING | {"idle_timeout_ms": 1000}
BRIEF = {"output_modalities": ["text"], "max_output_tokens": 1}


def posted(server, samples, rate=24000):
    """What chat makes of the same sound, with no cache in common."""
    reply = server.chat(
        messages=user(media_part("audio", sound_file(samples, rate))),
        audio={"format": "pcm16"},
        temperature=0,
        max_tokens=8,
        cache_salt=uuid.uuid4().hex,
    ).json()
    audio = reply["choices"][0]["message"]["audio"]
    return audio["transcript"], base64.b64decode(audio["data"]), reply["usage"]["total_tokens"]


def outcome(events):
    response = events[-1]["response"]
    return response["output"][0]["content"][0]["transcript"], sound_of(events), response["usage"]["total_tokens"]


def timeout_times(call):
    call.play(silence(2))
    event = call.until("input_audio_buffer.timeout_triggered")[-1]
    return event["audio_start_ms"], event["audio_end_ms"]


@pytest.mark.parametrize("louder_at_the_end", [False, True])
def test_sound_in_pieces_is_read_early_and_gives_what_one_chat_request_gives(server, louder_at_the_end, monkeypatch):
    """A spectrogram's floor follows the whole sound's peak, so a later peak changes what was read before it."""
    samples = np.concatenate([spoken(LONG)[: 24000 * 4] // 2, spoken()[:20000] // (1 if louder_at_the_end else 8)])
    stops, start = [], Worker.execute
    monkeypatch.setattr(Worker, "execute", lambda *args: (stops.extend(args[1].stops), start(*args))[1])
    with calling(server, audio=MANUAL, temperature=0, max_output_tokens=8, cache_salt=uuid.uuid4().hex) as call:
        call.play(samples, piece=4801)  # every other piece ends inside a sample
        eventually(lambda: max(stops, default=0) > 3 * 16 and not server.engine.outputs._completions)
        assert max(stops) == 3 * 16 + 1  # what follows the last whole page would only be read again
        call.send("input_audio_buffer.commit")
        events = call.respond()
    assert outcome(events) == posted(server, samples)
    # Two windows of 26 tokens were whole, which with the turn's opening fill three pages.
    assert events[-1]["response"]["usage"]["input_token_details"]["cached_tokens"] == (0 if louder_at_the_end else 48)


@pytest.mark.parametrize("detector", ["built-in", "silero"], indirect=True)
def test_a_detected_turn_is_the_sound_between_its_times(server):
    samples = turn()
    with calling(server, temperature=0, max_output_tokens=8) as call:
        call.play(samples)
        events = call.until("response.done")
    start, end = events[0]["audio_start_ms"], events[1]["audio_end_ms"]
    assert start == pytest.approx(1000 - 300, abs=100)
    assert end == pytest.approx(1000 + len(spoken()) / 24 + 500, abs=200)
    assert outcome(events) == posted(server, samples[24 * start : 24 * end])


@pytest.mark.parametrize("piece", [998, 10**6])
def test_turns_end_after_the_silence_that_is_set(server, piece):
    samples = np.concatenate([turn()[:-24000], silence(0.9), spoken(), silence(2)])
    for rule, turns in (LISTENING, 2), (LISTENING | {"type": "semantic_vad", "eagerness": "low"}, 1):
        with calling(server, audio={"input": {"turn_detection": rule}}) as call:
            call.play(samples, piece)
            call.send("input_audio_buffer.clear")
            assert len(of_type(call.until("input_audio_buffer.cleared"), "input_audio_buffer.committed")) == turns


def test_noise_begins_no_turn_but_can_be_committed(server):
    hiss = noise("white", 3, -30, 24000)
    with calling(server) as call:
        assert call.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        call.play(hiss)
        call.send("input_audio_buffer.commit")
        assert (event := call.receive())["type"] == "input_audio_buffer.committed"
        assert base64.b64decode(call.retrieve(event["item_id"])["content"][0]["audio"]) == hiss.tobytes()


@pytest.mark.parametrize(("type", "law"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_telephone_sound_in_and_out(server, type, law):
    data, format = SoundWriter(law, 8000).write(turn(rate=8000).tobytes()), {"format": {"type": type}}
    with calling(server, audio={"input": format, "output": format}, temperature=0, max_output_tokens=8) as call:
        call.play(data, piece=160)
        events = call.until("response.done")
    heard = from_g711(data[8 * events[0]["audio_start_ms"] : 8 * events[1]["audio_end_ms"]], law)
    text, pcm, tokens = posted(server, np.frombuffer(heard, "<i2"), 8000)
    writer = SoundWriter(law, 24000)
    assert outcome(events) == (text, writer.write(pcm) + writer.close(), tokens)


def test_a_silent_user_is_prompted_after_the_idle_timeout(server):
    rule = {"type": "server_vad", "idle_timeout_ms": 5000}
    with calling(server, audio={"input": {"turn_detection": rule}}, max_output_tokens=4) as call:
        call.add(said("Hello"))
        played = len(sound_of(call.respond())) / 48
        call.play(silence(6))
        event, *_ = call.until("response.done")
    assert event["type"] == "input_audio_buffer.timeout_triggered"
    assert event["audio_start_ms"] == pytest.approx(played, abs=1)
    assert event["audio_end_ms"] == pytest.approx(played + 5050, abs=50)


@pytest.mark.parametrize(
    "before", [None, LISTENING, LISTENING | {"idle_timeout_ms": 60_000}], ids=["off", "no timeout", "a longer one"]
)
def test_a_timeout_that_comes_into_force_starts_then(server, before):
    with calling(server, audio={"input": {"turn_detection": before}}, **BRIEF) as call:
        call.respond()
        call.play(silence(3))
        call.update(audio={"input": {"turn_detection": IMPATIENT}})
        assert timeout_times(call) == (3000, 4000)


@pytest.mark.parametrize(
    ("event", "start"),
    [
        ({"type": "conversation.item.create", "item": said("Still here")}, 500),
        ({"type": "input_audio_buffer.clear"}, 500),
        ({"type": "session.update", "session": {"instructions": "This changes no timer."}}, 0),
        ({"type": "response.create", "response": {"conversation": "none"}}, 0),
    ],
)
def test_what_restarts_the_idle_timer(server, event, start):
    with calling(server, audio={"input": {"turn_detection": IMPATIENT}}, **BRIEF) as call:
        call.respond()
        call.play(silence(0.5))
        call.send(**event)
        assert timeout_times(call) == (start, start + 1000)


def test_the_idle_timer_runs_after_a_response_that_was_truncated(server, script):
    script(server.engine, "On and on")
    with calling(server, audio={"input": {"turn_detection": IMPATIENT}}) as call:
        item_id = call.ask("response.create", "response.output_audio.delta")["item_id"]
        call.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0)
        assert timeout_times(call) == (0, 1000)


def test_noise_reduction_lowers_the_noise_and_keeps_the_speech(server):
    speech = np.concatenate([silence(3), spoken()])
    samples = speech + noise("white", len(speech) / 24000, -45, 24000)

    def committed(call):
        call.play(samples, piece=4801)
        item_id = call.ask("input_audio_buffer.commit", "input_audio_buffer.committed")["item_id"]
        return np.frombuffer(base64.b64decode(call.retrieve(item_id)["content"][0]["audio"]), "<i2")

    with calling(server, audio={"input": {"turn_detection": None, "noise_reduction": {"type": "far_field"}}}) as call:
        filtered = committed(call)
        assert len(filtered) == len(samples)
        assert filtered[48_000:72_000].std() < samples[48_000:72_000].std() / 2
        assert filtered[72_000:].std() == pytest.approx(speech[72_000:].std(), rel=0.1)
        for off in {"strength": 0}, None:
            call.update(audio={"input": {"noise_reduction": off}})
            assert np.array_equal(committed(call), samples)


def test_the_buffer_has_a_limit(server, monkeypatch):
    monkeypatch.setattr("moonlet.entrypoints.api.realtime.input_audio.MAX_SECONDS", 2)
    with calling(server, audio=MANUAL) as call:
        call.play(silence(2))
        assert call.refusal("input_audio_buffer.append", audio="AAAA")["code"] == "input_audio_buffer_full"
        call.ask("input_audio_buffer.commit", "input_audio_buffer.committed")
        call.update(audio={"input": {"turn_detection": LISTENING}})
        call.play(np.concatenate([silence(5), spoken(LONG)]))  # silence is let go, and speech is cut into turns
        started, stopped = call.until("input_audio_buffer.speech_stopped")[-2:]
        assert 1800 < stopped["audio_end_ms"] - started["audio_start_ms"] <= 2000
