from fixtures.qwen import FRAMES
from moonlet import LLM, Audio, SamplingParams


def test_the_first_frames_go_out_alone_and_pieces_then_grow(omni):
    with LLM(omni) as llm:
        events = llm.stream("Hi", SamplingParams(temperature=0, max_tokens=5, allowed_token_ids=range(400)), voice="")
        frames = [-(-len(event.pcm) // 480) for event in events if isinstance(event, Audio)]  # of 240 samples
    assert frames == [1] * 8 + [2, 2, 3, 3, FRAMES - 18]  # a quarter of all those before, rounded down
