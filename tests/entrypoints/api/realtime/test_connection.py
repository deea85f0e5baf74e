import base64
import json
from itertools import groupby

import pytest

from fixtures.samples import data_url, encoded, picture
from fixtures.servers import serving_here
from fixtures.voice import MANUAL, calling, of_type, said, silence, sound_of, spoken, turn

WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call><|im_end|>'


def test_a_conversation_with_an_interruption_and_a_call(server, script, prompts):
    with calling(server, instructions="Be brief.", tools=[WEATHER], audio={"output": {"voice": "marin"}}) as call:
        script(server.engine, "Good morning.<|im_end|>")
        call.play(turn("Good morning, how are you?"))
        events = call.until("response.done")
        assert [type for type, _ in groupby("deltas" if "delta" in each else each["type"] for each in events)] == [
            *(f"input_audio_buffer.{step}" for step in ("speech_started", "speech_stopped", "committed")),
            *("conversation.item.added", "conversation.item.done", "response.created", "response.output_item.added"),
            *("conversation.item.added", "response.content_part.added", "deltas", "response.output_audio.done"),
            *("response.output_audio_transcript.done", "response.content_part.done", "response.output_item.done"),
            *("conversation.item.done", "response.done"),
        ]
        assert len({each["item_id"] for each in events[:3]} | {events[3]["item"]["id"]}) == 1
        assert events[7]["previous_item_id"] == events[0]["item_id"]
        first = events[-1]["response"]
        assert first["status"] == "completed" and sound_of(events)
        assert first["output"][0]["content"] == [{"type": "output_audio", "transcript": "Good morning."}]

        script(server.engine, "Once upon a time")  # and so on without end
        call.play(turn("Tell me a story."))
        story = call.until("response.output_audio.delta")[-1]["item_id"]
        call.play(spoken())
        cut = call.until("response.done")[-1]["response"]
        assert cut["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        assert cut["usage"]["input_token_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16
        call.ask("conversation.item.truncate", "conversation.item.truncated", item_id=story, audio_end_ms=1)

        script(server.engine, CALL)
        call.play(silence(1))
        events = call.until("response.done")
        [done] = of_type(events, "response.function_call_arguments.done")
        deltas = of_type(events, "response.function_call_arguments.delta")
        assert "".join(each["delta"] for each in deltas) == done["arguments"]
        assert (done["name"], json.loads(done["arguments"])) == ("weather", {"city": "Paris"}) and not sound_of(events)

        script(server.engine, "It is sunny.<|im_end|>")
        call.add({"type": "function_call_output", "call_id": done["call_id"], "output": "sunny"})
        assert call.respond()[-1]["response"]["output"][0]["content"][0]["transcript"] == "It is sunny."
    roles = [turn[0] for turn in prompts[-1].split("<|im_start|>")[1:]]
    assert "".join(roles) == "ssuauuata"  # the tools come first, and the story was never heard
    assert all(text in prompts[-1] for text in ("Be brief.", "Good morning.", "Paris", "sunny"))


@pytest.mark.slow
def test_a_model_that_neither_hears_nor_speaks_answers_in_text(smolvlm):
    image = {"type": "input_image", "image_url": data_url(encoded(picture(40, 30)), "image/png")}
    with serving_here(smolvlm) as server, calling(server, temperature=0, max_output_tokens=6) as call:
        assert call.session["output_modalities"] == ["text"]
        call.add({"type": "message", "role": "user", "content": [image, {"type": "input_text", "text": "What?"}]})
        events = call.respond()
        parts = [{"type": "image_url", "image_url": {"url": image["image_url"]}}, {"type": "text", "text": "What?"}]
        wanted = server.chat(messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=6).json()
        text = "".join(each["delta"] for each in of_type(events, "response.output_text.delta"))
        assert text == wanted["choices"][0]["message"]["content"] != ""
        response = events[-1]["response"]
        assert response["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
        assert response["usage"]["total_tokens"] == wanted["usage"]["total_tokens"]
        assert response["usage"]["input_token_details"]["image_tokens"] > 0
        assert "cannot hear" in call.refusal("input_audio_buffer.append", audio="AAAA")["message"]
        assert "cannot speak" in call.refusal("session.update", session={"output_modalities": ["audio"]})["message"]


def test_items_keep_the_ids_and_places_that_the_client_gives(server, prompts):
    with calling(server, max_output_tokens=1) as call:
        assert call.add(said("two", id="b"))["previous_item_id"] is None
        assert call.add(said("one", "system", id="a"), previous_item_id="root")["previous_item_id"] is None
        assert call.add(said("four", id="d"))["previous_item_id"] == "b"
        assert call.add(said("three", "assistant", id="c"), previous_item_id="b")["previous_item_id"] == "b"
        assert call.ask("conversation.item.delete", "conversation.item.deleted", item_id="b")["item_id"] == "b"
        assert call.refusal("conversation.item.retrieve", item_id="b")["code"] == "item_retrieve_invalid_item_id"
        assert call.refusal("conversation.item.create", item=said("again", id="a"))["param"] == "item.id"
        audio = base64.b64encode(spoken()).decode()
        call.add({"type": "message", "id": "e", "role": "user", "content": [{"type": "input_audio", "audio": audio}]})
        assert call.retrieve("e")["content"] == [{"type": "input_audio", "audio": audio}]
        call.respond()
    assert [turn[2:5] for turn in prompts[0].split("<|im_start|>")[1:-1]] == ["one", "thr", "fou", "<|a"]


def test_one_response_at_a_time_writes_to_the_conversation(server, script, prompts):
    script(server.engine, "On and on")
    with calling(server, instructions="Usual.") as call:
        assert call.refusal("response.cancel")["code"] == "response_cancel_not_active"
        call.add(said("Hello", id="a"))
        created = call.ask("response.create", "response.created", response={"metadata": {"my": "id"}})["response"]
        assert created["metadata"] == {"my": "id"}
        assert call.refusal("response.create")["code"] == "conversation_already_has_active_response"

        aside = {"conversation": "none", "output_modalities": ["text"], "max_output_tokens": 3, "instructions": "Odd."}
        events = call.respond(**aside, input=[{"type": "item_reference", "id": "a"}, said("Sum up")])
        [item] = events[-1]["response"]["output"]
        assert call.refusal("conversation.item.retrieve", item_id=item["id"])["param"] == "item_id"
        [asked] = [prompt for prompt in prompts if "Sum up" in prompt]
        assert "Hello" in asked and "Odd." in asked and "Usual." not in asked

        cut = call.ask("response.cancel", "response.done")["response"]
        assert (cut["id"], cut["status_details"]["reason"]) == (created["id"], "client_cancelled")
        call.send("input_audio_buffer.clear")
        assert call.receive()["type"] == "input_audio_buffer.cleared"  # and nothing more of the response


def test_a_turn_that_does_not_interrupt_is_answered_afterwards(server, script):
    script(server.engine, "On and on")
    rule = {"type": "server_vad", "interrupt_response": False}
    with calling(server, audio={"input": {"turn_detection": rule}}) as call:
        call.send("response.create")
        call.play(turn())
        assert not of_type(call.until("input_audio_buffer.committed"), "response.done")
        call.ask("response.cancel", "response.done")
        assert call.receive()["type"] == "response.created"


def test_truncating_keeps_the_words_that_were_heard(server, script, prompts):
    script(server.engine, "aa bb cc dd ee ff gg hh<|im_end|>")
    with calling(server, temperature=0) as call:
        call.add(said("Hello", id="a"))
        events = call.respond()
        where = {"item_id": events[-1]["response"]["output"][0]["id"], "content_index": 0}
        length = len(sound_of(events)) // 48
        assert call.refusal("conversation.item.truncate", **where, audio_end_ms=length + 2)["param"] == "audio_end_ms"
        assert call.refusal("conversation.item.truncate", item_id="a", audio_end_ms=0)["param"] == "item_id"
        call.ask("conversation.item.truncate", "conversation.item.truncated", **where, audio_end_ms=length * 6 // 10)
        assert call.retrieve(where["item_id"])["content"][0]["transcript"] == "aa bb cc dd"
        call.respond()
    assert "dd<|im_end|>" in prompts[-1]


def test_an_update_changes_only_what_it_names(server):
    with calling(server, instructions="Hi", audio={"input": {"transcription": {"language": "fr"}}}) as call:
        before = call.session
        after = call.update(audio=MANUAL | {"output": {"voice": {"id": "Chelsie"}}}, instructions=None)
        before["audio"]["input"]["turn_detection"], before["audio"]["output"]["voice"] = None, "Chelsie"
        assert after == before


@pytest.mark.parametrize(
    ("event", "param"),
    [
        ({"type": "dance"}, "type"),
        ({"type": 7}, "type"),
        ({"type": "session.update"}, "session"),
        ({"type": "session.update", "session": {"model": "other"}}, "model"),
        ({"type": "session.update", "session": {"audio": {"output": {"voice": "x"}}}}, "session.audio.output.voice"),
        ({"type": "session.update", "session": {"audio": {"input": {"format": {"rate": 8}}}}}, "session.audio.input."),
        ({"type": "session.update", "session": {"audio": {"output": {"audio": {"input": 1}, "speed": {}}}}}, "session"),
        ({"type": "session.update", "session": {"instructions": "New", "tools": [{}]}}, "session.tools[0].name"),
        ({"type": "session.update", "session": {"tool_choice": "required"}}, "session.tool_choice"),
        ({"type": "session.update", "session": {"temperature": -1}}, "session.temperature"),
        ({"type": "response.create", "response": {"max_output_tokens": 0}}, "response.max_output_tokens"),
        ({"type": "response.create", "response": {"input": [{"type": "item_reference", "id": "x"}]}}, "response.input"),
        ({"type": "input_audio_buffer.append", "audio": "née"}, "audio"),
        ({"type": "input_audio_buffer.append", "audio": "!!!!"}, "audio"),
        ({"type": "conversation.item.create", "item": {"type": "message"}}, "item.role"),
        ({"type": "conversation.item.create", "item": said("Hi"), "previous_item_id": "x"}, "previous_item_id"),
        ({"type": "conversation.item.create", "item": said("Hi") | {"role": "assistant"}}, "item.content[0].type"),
        *(
            ({"type": "conversation.item.create", "item": {"role": "user", "content": [part]}}, "item.content[0]")
            for part in (
                {"type": "input_image", "image_url": data_url(b"junk")},
                {"type": "input_image", "image_url": "data:;base64,"},
                {"type": "input_audio", "audio": "AAAA"},
            )
        ),
    ],
)
def test_a_bad_event_gets_an_error_and_changes_nothing(server, event, param):
    with calling(server) as call:
        error = call.refusal(**event, event_id="mine")
        assert error["event_id"] == "mine" and error["type"] == "invalid_request_error"
        assert error["param"].startswith(param)
        assert call.update() == call.session and call.add(said("Hi"))["previous_item_id"] is None
