"""Windows, sinks and the other ops of the later families on a pretend GPU, against the CPU."""

from fixtures import families
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401


def compare(model, on_card, ask, **settings):  # noqa: F811
    llm, _ = on_card(model, dtype="float32", max_num_batched_tokens=16, **settings)
    with llm, LLM(model, dtype="float32") as cpu:
        assert_same(ask(llm), ask(cpu))


def test_gpt_oss(on_card, tmp_path):  # noqa: F811
    model = edited(families.gpt_oss(tmp_path / "saved"), tmp_path / "narrow", sliding_window=3)
    compare(model, on_card, lambda llm: generate_reply(llm, [30, 31, 32, 33, 34], greedy(2)), enforce_eager=True)


def test_gemma_3_with_an_image(on_card, tmp_path):  # noqa: F811
    model = families.gemma3(tmp_path, layers=2)
    compare(model, on_card, lambda llm: chat_reply(llm, user(image_part(picture(40, 30))), greedy(2)))
