"""Whole engines whose layers keep states or windows. `tests/scheduler/test_states.py` has the cases on integers."""

import random
from itertools import pairwise

import pytest

from fixtures import families, flash, hybrids, kimi_hybrids
from fixtures.drafts import draft_planner_of, widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.resuming import SETTINGS, ask, ask_in_turn, random_turns, words
from fixtures.servers import serving_here
from moonlet import LLM
from moonlet.kernels.reference import Reference

# Each writes a checkpoint into a folder, and returns where it is. The second value is its `speculative_config`.
MINIATURES = {
    "qwen3.5": (lambda folder: hybrids.with_mtp_head(hybrids.text(folder), folder / "with-head"), None),
    "flash-next": (lambda folder: flash.with_mtp_head(flash.shallow(folder), folder / "with-head"), None),
    "gemma3": (families.gemma3_text, {"method": "ngram", "num_speculative_tokens": 3}),
    "kimi-linear": (kimi_hybrids.linear, {"method": "ngram", "num_speculative_tokens": 3}),
    "kimi-k3": (kimi_hybrids.k3_text, {"method": "ngram", "num_speculative_tokens": 3}),
}

# Like Qwen3.5's, it opens the reasoning of a new turn, and drops that of the earlier ones.
DROPS_REASONING = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
"""


@pytest.fixture(scope="module", params=MINIATURES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return MINIATURES[name][0](tmp_path_factory.mktemp("miniature"))


@pytest.fixture(scope="module")
def turns(folder):
    return random_turns(folder, seed=0)


def stats_of(llm):
    return llm._engine.outputs.stats


def preempt_now_and_then(scheduler):
    """A full cache preempts only where a page ends. This does at any token, and the sequence finds what is cached."""
    rng = random.Random(0)
    schedule = scheduler.schedule

    def preempting():
        if scheduler.running and rng.random() < 0.15:
            scheduler._preempt(rng.choice(scheduler.running))
        return schedule()

    scheduler.schedule = preempting


def test_replies_are_the_same_when_cached_and_when_restored_from_disk_after_a_restart(folder, turns, tmp_path):
    with LLM(folder, prefix_cache_dir=tmp_path, max_num_batched_tokens=24, **SETTINGS) as llm:
        assert ask_in_turn(llm, turns).count(0) < 3
        from_memory = ask_in_turn(llm, turns)
        assert all(from_memory) and not stats_of(llm).offloaded["disk"][0]
    with LLM(folder, prefix_cache_dir=tmp_path, max_num_batched_tokens=24, **SETTINGS) as llm:
        assert ask_in_turn(llm, turns) == pytest.approx(from_memory, abs=15)  # For less than a page, it asks no disk.
        assert stats_of(llm).offloaded["disk"][0]


@pytest.mark.usefixtures("widest")
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_replies_are_the_same_when_drafted_and_preempted(name, folder, turns, as_on_a_gpu, monkeypatch):
    """On a GPU, steps overlap and are padded to the sizes of graphs. The reference kernels can do both here."""
    settings = SETTINGS | {"speculative_config": MINIATURES[name][1], "max_num_seqs": 4}
    if as_on_a_gpu:
        settings["kernels"] = "reference"
        monkeypatch.setattr(Reference, "batch_sizes", lambda ops, most: [5, most])
        monkeypatch.setattr("moonlet.loading.load.max_prompt_rows", lambda platform, step_tokens: 32)
    with LLM(folder, **settings) as llm:
        scheduler = llm._engine.client.core.text.scheduler
        llm._engine.client.core.text.executor.overlaps = as_on_a_gpu
        preempt_now_and_then(scheduler)
        ask(llm, turns[:5] if as_on_a_gpu else turns)
        verified, accepted = draft_planner_of(llm).stats
        assert 0 < accepted[2] < verified[2] and scheduler.preemptions


def test_each_of_ten_turns_computes_only_what_it_does_not_share_with_the_turn_before(tmp_path):
    rng = random.Random(0)
    system = {"role": "system", "content": " ".join(words(rng, 1) for _ in range(60))}
    messages = [system]
    outputs = []
    with LLM(hybrids.text(tmp_path), chat_template=DROPS_REASONING) as llm:
        for _ in range(10):
            messages.append({"role": "user", "content": words(rng, 20)})
            outputs += llm.chat(messages, greedy(20))
            messages.append({"role": "assistant", "content": words(rng, 20)})
        [other_user] = llm.chat([system, {"role": "user", "content": "Who else?"}], greedy(1))
        assert stats_of(llm).recomputed_tokens == 0

    for before, output in *pairwise(outputs), (outputs[0], other_user):
        pairs = zip(before.prompt_token_ids, output.prompt_token_ids, strict=False)
        num_shared = next(index for index, (a, b) in enumerate(pairs) if a != b)
        assert 100 <= output.num_cached_tokens == num_shared


def test_a_metric_counts_the_pages_that_were_computed_again_for_want_of_a_state(tmp_path):
    with serving_here(hybrids.text(tmp_path)) as server:
        for ending in 70, 71, 72:  # The second shows the junction, and the third is resumed there.
            prompt = [*range(30, 70), *[ending] * 9]
            server.http.post("/v1/completions", json={"model": "m", "prompt": prompt, "max_tokens": 1})
        lines = server.http.get("/metrics").text.splitlines()
    for name in "recomputed_tokens", "hits":
        [line] = [line for line in lines if line.startswith(f"vllm:prefix_cache_{name}_total")]
        assert float(line.split()[-1]) == 32
