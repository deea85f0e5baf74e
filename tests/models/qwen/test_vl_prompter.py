import pytest

from fixtures import qwen
from fixtures.samples import media_part, picture, user, video_file
from moonlet import LLM
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import read_messages

PAD = qwen.IDS["<|video_pad|>"]


@pytest.fixture(scope="module")
def vl(tmp_path_factory):
    return qwen.vl(tmp_path_factory.mktemp("vl"))


def tokens(llm, *parts):
    return llm._engine.prompt(Conversation(read_messages(user(*parts)))).tokens


def test_the_frames_of_a_video_share_the_checkpoints_pixels(vl):
    """Four frames get 9 tokens' worth each, which at 4 to 3 is 3 tokens by 2."""
    with LLM(vl) as llm:
        assert tokens(llm, media_part("video", video_file([picture(320, 240)] * 4, 2))).count(PAD) == 2 * 6


def test_a_long_video_keeps_to_its_budget_with_its_timestamps(vl):
    with LLM(vl, max_video_tokens=100) as llm:
        seen = tokens(llm, media_part("video", video_file([picture(64, 64)] * 200, 1)))
        assert 70 < len(seen) - len(tokens(llm, "")) <= 100


def test_a_typed_placeholder_stays_text(vl):
    with LLM(vl) as llm:
        assert PAD not in tokens(llm, "<|vision_start|><|video_pad|><|vision_end|>")
