import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures import families, hybrids
from fixtures.drafts import NO_DRAFTS, draft_planner_of, widest  # noqa: F401
from fixtures.eagle import LATENT
from fixtures.miniatures import DECODER, _save
from fixtures.mtp import PlainHead
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.mtp import MtpHead
from moonlet.weights.policy import Policy

PROMPT = list(range(30, 70))
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    sizes = DECODER | LATENT | EXPERTS | {"num_hidden_layers": 2, "rope_scaling": None}
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes))
    folder = _save(model, tmp_path_factory.mktemp("deepseek"))
    head = PlainHead(transformers.DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.float32))
    head.save_as_layer(folder)
    return folder, head


@pytest.fixture
def glm(tmp_path):
    head = PlainHead(transformers.AutoModelForCausalLM.from_pretrained(families.glm(tmp_path), dtype=torch.float32))
    head.save_as_layer(tmp_path)
    return tmp_path, head


@pytest.fixture
def qwen(tmp_path):
    """Its last layer has full attention, as the head's has."""
    hybrids.text(tmp_path, experts=True, layer_types=["linear_attention"] * 3 + ["full_attention"])
    head = PlainHead(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    head.save_as_qwen(tmp_path)
    return tmp_path, head


def needs_of(folder, **flags):
    return ModelSpec.of(EngineConfig.from_flags(model=str(folder), **flags)).estimate(Policy())


@pytest.mark.usefixtures("widest")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek", {}),
        ("glm", {}),
        ("qwen", {}),
        ("deepseek", {"expert_cache": 200_000}),
        pytest.param("deepseek", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_each_draft_token_has_the_plain_heads_logits(request, family, settings, monkeypatch):
    folder, head = request.getfixturevalue(family)
    seen = []
    logits = MtpHead.logits
    monkeypatch.setattr(MtpHead, "logits", lambda *args: seen.append(logits(*args)) or seen[-1])
    with LLM(folder, dtype="float32", speculative_config=MTP, max_num_batched_tokens=24, **settings) as llm:
        reply = generate_reply(llm, PROMPT, greedy(12))
    assert_matches(reply, head.model, 1e-4)

    first, second = (head.chain(PROMPT + reply.token_ids[:known], 3) for known in (1, 2))
    assert reply.token_ids[1] != first[0].argmax()  # The first draft is rejected, so the second starts one token on.
    torch.testing.assert_close(torch.cat(seen[:6]), torch.stack(first + second), atol=1e-3, rtol=0)


def test_the_head_drafts_by_default(deepseek):
    with LLM(deepseek[0], dtype="float32") as llm:
        generate_reply(llm, PROMPT, greedy(4))
        assert draft_planner_of(llm).stats.verified[0] > 0  # No token of the prompt is repeated, so n-grams have none.


def test_the_planner_counts_the_heads_weights_and_cache(deepseek):
    folder, head = deepseek
    plain = needs_of(folder, speculative_config=NO_DRAFTS)
    drafted = needs_of(folder)
    layers = head.model.config.num_hidden_layers
    assert drafted.token_bytes * layers == plain.token_bytes * (layers + 1)
    assert drafted.resident_bytes - plain.resident_bytes >= 2 * sum(p.numel() for p in head.layer.parameters())


def test_a_copy_with_only_a_part_of_its_head_runs_without_it(deepseek, tmp_path, caplog):
    shutil.copytree(deepseek[0], tmp_path, dirs_exist_ok=True)
    tensors = load_file(deepseek[0] / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "shared_head" not in name}, tmp_path / "model.safetensors")
    assert not needs_of(tmp_path).has_mtp_head
    with LLM(tmp_path, dtype="float32", speculative_config=MTP) as llm:
        assert_matches(generate_reply(llm, PROMPT, greedy(4)), deepseek[1].model, 1e-4)
    assert "has no MTP head" in caplog.text
