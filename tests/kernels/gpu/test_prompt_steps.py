"""Steps that mix decoding and prompts are replayed as graphs on the pretend card, with each kind of per-row input."""

import pytest

from fixtures import families, hybrids
from fixtures.adapters import ATTENTION, STACKED_EXPERTS, adapted, base_model, lora_request
from fixtures.card import PretendFloor
from fixtures.oracle import assert_matches, greedy
from moonlet.worker.model_runner import ModelRunner
from moonlet.worker.prompt_graphs import PromptGraphs
from tests.kernels.gpu.test_backend import on_card  # noqa: F401

# The short ones decode while the long one is still being read, in chunks that cross pages and a window.
PROMPTS = [[*range(30, 35)], [*range(40, 93)], [*range(100, 109)]]


@pytest.fixture
def generate(on_card, monkeypatch):  # noqa: F811
    """It checks that no step ran eagerly, and that some step was mixed."""
    steps = []
    run = PromptGraphs.run
    monkeypatch.setattr(PromptGraphs, "run", lambda *arguments: (steps.append(arguments[1]), run(*arguments))[1])
    monkeypatch.delattr(ModelRunner, "_run_eagerly")
    monkeypatch.setattr("moonlet.loading.load.max_prompt_rows", lambda platform, step_tokens: step_tokens)

    def replies(folder, loras=None, **settings):
        sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 19}
        llm, _ = on_card(folder, PretendFloor, dtype="float32", **sizes, **settings)
        with llm:
            outputs = llm.generate(PROMPTS, greedy(4), lora_request=loras, use_tqdm=False)
        assert any(len(step.stops) > 1 and 1 in step.query_starts for step in steps)
        return [output.outputs[0].reply for output in outputs]

    return replies


@pytest.mark.parametrize("miniature", [hybrids.text, families.gpt_oss], ids=["states", "windows"])
def test_states_and_windows(miniature, generate, tmp_path):
    folder = miniature(tmp_path)
    for reply in generate(folder):
        assert_matches(reply, base_model(folder))


def test_an_adapter_for_each_row(granite, generate, tmp_path):
    base = base_model(granite)
    modules = [*ATTENTION, "embed_tokens", "lm_head"]
    first = adapted(base, tmp_path / "a", target_modules=modules)
    second = adapted(base, tmp_path / "b", seed=1, target_modules=modules, target_parameters=STACKED_EXPERTS)
    loras = [lora_request(tmp_path / "a"), lora_request(tmp_path / "b"), None]
    for reply, model in zip(
        generate(granite, loras, enable_lora=True, max_loras=2), [first, second, base], strict=True
    ):
        assert_matches(reply, model)


def test_the_floor_replays_the_graphs_of_the_start_for_a_first_prompt(granite, on_card):  # noqa: F811
    llm, driver = on_card(granite, PretendFloor, dtype="float32")
    recordings = driver.recordings
    with llm:
        llm.generate(PROMPTS[:1], greedy(2), use_tqdm=False)
    assert driver.replays and driver.recordings == recordings
