import pytest

from fixtures.servers import serving_here
from fixtures.voice import MANUAL, calling, of_type, said, spoken


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni, max_model_len=256, limit_mm_per_prompt={"audio": 2}) as server:
        yield server


@pytest.mark.slow
def test_a_conversation_that_outgrows_the_context_drops_its_oldest_turns(server, script, prompts):
    script(server.engine, "Yes.<|im_end|>")
    with calling(server, output_modalities=["text"]) as call:
        call.add(said("Rules.", "system"))
        dropped = []
        for number in range(30):
            call.add(said(f"Turn {number}.", id=f"{number}"))
            events = call.respond()
            assert events[-1]["response"]["status"] == "completed"
            assert events[-1]["response"]["usage"]["input_tokens"] <= 192  # a quarter is left for the reply
            dropped.append([each["item_id"] for each in of_type(events, "conversation.item.deleted")])
    gone = [int(id) for ids in dropped for id in ids if id.isdigit()]
    assert gone == [*range(len(gone))] and 10 < len(gone) < 29
    assert [number for number in range(30) if f"Turn {number}." in prompts[-1]] == [*range(len(gone), 30)]
    assert "Rules." in prompts[-1] and sum(map(bool, dropped)) < len(gone)  # several go at once


def test_so_does_one_with_more_media_than_a_prompt_may_hold(server, prompts):
    with calling(server, audio=MANUAL, max_output_tokens=1) as call:
        for _ in range(3):
            call.play(spoken("Hello"))
            call.send("input_audio_buffer.commit")
        assert call.respond()[-1]["response"]["status"] == "incomplete"
    assert prompts[-1].count("<|audio_start|>") == 2


@pytest.mark.parametrize(("turns", "truncation"), [(1, "auto"), (10, "disabled")])
def test_what_cannot_be_shortened_fails(server, turns, truncation):
    with calling(server, truncation=truncation) as call:
        for _ in range(turns):
            call.add(said("q " * (300 // turns)))
        response = call.respond()[-1]["response"]
        assert response["status"] == "failed"
        assert "maximum context length" in response["status_details"]["error"]["message"]
        assert response["status_details"]["error"]["code"] == "context_length_exceeded"
