"""A wrong layer, offset or page only lowers acceptance. So a draft is trained, and its acceptance is counted twice."""

from itertools import takewhile
from operator import eq

import pytest
import torch
import torch.nn.functional as F
import transformers

from fixtures import eagle
from fixtures.drafts import draft_planner_of, widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from moonlet.worker.batch_sampler import BatchSampler

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("widest")]

# They share a page and more, and then part exactly at the border of the second, whose last state meets the next token.
PROMPTS, REPLY = [[*range(30, 62), *range(100 + 9 * n, 104 + 9 * n)] for n in range(4)], 24


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = eagle.target(tmp_path_factory.mktemp("target"))
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    texts = torch.tensor(PROMPTS)
    for _ in range(REPLY):
        texts = torch.cat((texts, model(texts).logits[:, -1:].argmax(-1)), 1)
    draft, taps = eagle.Draft(model, latent=True), eagle.tapped(model, texts[:, :-2])
    optimizer, start = torch.optim.Adam(draft.parameters(), 3e-3), len(PROMPTS[0]) - 1
    for _ in range(6):  # too few to learn the texts by heart
        logits, _ = draft(draft.fuse(taps), texts[:, 1:-1])
        optimizer.zero_grad()
        F.cross_entropy(logits[:, start:].mT, texts[:, start + 2 :]).backward()
        optimizer.step()
    return folder, draft, texts.tolist()


def counted_outside(draft, texts, taps=(2, 3, 4)):
    verified, accepted = [0] * 3, [0] * 3
    for text in texts:
        known = len(PROMPTS[0]) + 1
        while known < len(text):
            width = min(3, len(text) - known - 1)
            hits = len([*takewhile(bool, map(eq, draft.chain(text[:known], width, taps)[1], text[known:]))])
            verified = [count + (position < width) for position, count in enumerate(verified)]
            accepted = [count + (position < hits) for position, count in enumerate(accepted)]
            known += hits + 1
    return tuple(verified), tuple(accepted)


@pytest.fixture(scope="module")
def outside(trained):
    return counted_outside(*trained[1:])


def test_the_count_would_show_a_wrong_layer(trained, outside):
    verified, accepted = counted_outside(*trained[1:], taps=(1, 2, 3))
    assert outside[1][0] / outside[0][0] > max(0.5, accepted[0] / verified[0]) and outside[1][1] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 16},
        {"enforce_eager": True, "kernels": "reference"},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    ],
)
def test_acceptance_through_the_engine_equals_that_outside(trained, outside, settings, tmp_path):
    folder, draft, texts = trained
    with LLM(folder, dtype="float32", speculative_config=draft.save(tmp_path), **settings) as llm:
        replies = [generate_reply(llm, prompt, greedy(REPLY)) for prompt in PROMPTS]
        assert draft_planner_of(llm).stats == outside
    assert [reply.prompt_token_ids + reply.token_ids for reply in replies] == texts
    assert [reply.usage.cached_tokens for reply in replies] == [0, 16, 16, 16]


def test_drafts_of_overlapped_steps_start_from_what_was_really_accepted(trained, tmp_path, monkeypatch):
    """Such a step is scheduled before the host knows how many tokens the last one has accepted."""
    folder, draft, texts = trained
    drafts, sample = {}, BatchSampler.sample

    def noting(self, logits, runs):
        drafts.update({len(PROMPTS[0]) + run.state.sampler.length: run.draft for run in runs if run.draft})
        return sample(self, logits, runs)

    monkeypatch.setattr(BatchSampler, "sample", noting)
    with LLM(folder, dtype="float32", speculative_config=draft.save(tmp_path)) as llm:
        llm._engine.client.core.text.executor.overlaps = True
        reply = generate_reply(llm, PROMPTS[0], greedy(REPLY))
        verified, accepted = draft_planner_of(llm).stats
    assert PROMPTS[0] + reply.token_ids == texts[0] and 0 < sum(accepted) < sum(verified)
    assert drafts == {known: draft.chain(texts[0][:known], len(own), (2, 3, 4))[1] for known, own in drafts.items()}
