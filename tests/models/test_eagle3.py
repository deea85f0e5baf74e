import pytest
import torch
import transformers

from fixtures import eagle
from fixtures.drafts import widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.eagle3 import Eagle3
from moonlet.weights.policy import Policy

PROMPT = list(range(30, 70))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = eagle.target(tmp_path_factory.mktemp("target"))
    return folder, transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.usefixtures("widest")
@pytest.mark.parametrize(
    ("options", "ids", "taps"),
    [
        ({}, None, (2, 3, 4)),
        ({"latent": True, "fc_norm": True, "norm_output": True, "layer": "layers.0"}, [1, 2, 5], (2, 3, 6)),
        ({"vocabulary": range(3, 400, 3), "norm_before_residual": True, "norm_before_fc": True}, [0, 3, 5], (0, 3, 5)),
    ],
)
def test_each_guess_has_the_plain_drafts_logits(target, options, ids, taps, tmp_path, monkeypatch):
    draft, seen, scores = eagle.Draft(target[1], **options), [], Eagle3.logits
    monkeypatch.setattr(Eagle3, "logits", lambda *args: seen.append(scores(*args)) or seen[-1])
    config = draft.save(tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": ids})
    with LLM(target[0], dtype="float32", speculative_config=config, max_num_batched_tokens=24) as llm:
        reply = generate_reply(llm, PROMPT, greedy(12))
    assert reply.token_ids[1] != draft.chain(PROMPT + reply.token_ids[:1], 1, taps)[1][0]  # so the next is a token on
    wanted = [row for known in (1, 2) for row in draft.chain(PROMPT + reply.token_ids[:known], 3, taps)[0]]
    torch.testing.assert_close(torch.cat(seen[:6]), torch.stack(wanted), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 7168}, "hidden size of 7,168, and the model one of 96"),
        ({"vocab_size": 163840}, "vocabulary of 163,840, and the model one of 420"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 30, 58]}, r"layers \[2, 30, 58\], and the model has 7"),
        ({"architectures": ["LlamaForCausalLM"]}, "not an EAGLE-3 draft"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(target, changes, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        LLM(target[0], speculative_config=eagle.Draft(target[1]).save(tmp_path, **changes))


def test_the_planner_counts_the_drafts_weights_and_cache(target, tmp_path):
    draft = eagle.Draft(target[1])
    plain, drafted = (
        ModelSpec.of(EngineConfig.from_flags(model=str(target[0]), speculative_config=config)).estimate(Policy())
        for config in (None, draft.save(tmp_path))
    )
    assert drafted.resident_bytes - plain.resident_bytes == sum(
        p.numel() * (2 if p.ndim > 1 else 4) for p in draft.parameters()
    )
    assert drafted.token_bytes / plain.token_bytes == 8 / 7
