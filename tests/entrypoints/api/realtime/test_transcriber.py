from tests.support.voice import Call, calling, of_type, turn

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
