from fixtures.voice import MANUAL, Call, calling, noise, of_type, silence, spoken, turn

EVENTS = "conversation.item.input_audio_transcription"


def test_a_transcript_follows_the_first_sound_of_the_reply(server, script, prompts):
    script(server.engine, "Bonjour.<|im_end|>")
    with calling(server, audio={"input": {"transcription": {"model": "whisper-1", "language": "fr"}}}) as call:
        call.play(turn())
        *events, done = call.until(f"{EVENTS}.completed")
        deltas = of_type(events, f"{EVENTS}.delta")
        assert "".join(each["delta"] for each in deltas) == done["transcript"] == "Bonjour."
        assert of_type(events[: events.index(deltas[0])], "response.output_audio.delta")
        assert call.retrieve(events[0]["item_id"])["content"][0]["transcript"] == "Bonjour."
    assert "Transcribe the French audio" in prompts[-1]


def test_a_transcription_session_gets_no_replies(server, script):
    script(server.engine, "Hello.<|im_end|>")
    with server.client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        call = Call(connection)
        call.play(turn())
        assert not of_type(call.until(f"{EVENTS}.completed"), "response.created")


def transcribe(call, samples):
    call.play(samples)
    call.send("input_audio_buffer.commit")
    return call.until(f"{EVENTS}.completed")


def test_silence_is_empty_and_a_model_that_loops_is_stopped(server, script):
    script(server.engine, "on and on")
    with calling(server, audio={"input": MANUAL["input"] | {"transcription": {}}}) as call:
        for samples in silence(3), noise("pink", 1, -50, 24000):
            done = transcribe(call, samples)[-1]
            assert (done["transcript"], done["usage"]["total_tokens"]) == ("", 0)
        assert transcribe(call, spoken()[:24000])[-1]["usage"]["output_tokens"] == 64 + 20


def test_hints_and_logprobs_with_a_model_name_that_implies_manual_turns(server, script, prompts):
    script(server.engine, "Bonjour.<|im_end|>")
    wanted = {"model": "gpt-live-transcribe", "languages": ["fr", "de"], "keywords": ["Ada"], "delay": "low"}
    include = ["item.input_audio_transcription.logprobs"]
    with calling(server, type="transcription", audio={"input": {"transcription": wanted}}, include=include) as call:
        assert call.session["audio"]["input"]["turn_detection"] is None
        *events, done = transcribe(call, spoken("Hello"))
    streamed = [each for delta in of_type(events, f"{EVENTS}.delta") for each in delta["logprobs"]]
    assert "".join(each["token"] for each in streamed).startswith("Bonjour.")
    assert streamed == done["logprobs"][: len(streamed)]
    assert "French or German audio" in prompts[-1] and "Ada" in prompts[-1]
