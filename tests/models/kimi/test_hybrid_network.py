"""Kimi-Linear against `transformers`, and Kimi-K3 against its formulas."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fixtures import adapters, kimi, kimi_hybrids
from fixtures.copies import resaved, tensors_of
from fixtures.drafts import NO_DRAFTS
from fixtures.k3_oracle import K3Oracle
from fixtures.miniatures import edited, write_json
from fixtures.oracle import assert_matches, greedy, logprobs_from
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.layers.experts.on_disk import OnDisk
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy
from tests.layers.test_exchange import SHARED, on_threads, together  # noqa: F401

PROMPT = np.random.default_rng(0).integers(1, 400, 37).tolist()
TOLERANCE = 2e-4
SETTINGS = {"dtype": "float32", "max_model_len": 512, "threads": 1, "speculative_config": NO_DRAFTS}


def check(folder, oracle, **settings):
    with LLM(folder, **SETTINGS, **settings) as llm:
        assert_matches(generate_reply(llm, PROMPT, greedy()), oracle, TOLERANCE)


def test_kimi_linear_as_it_is_saved_and_as_a_trainer_has_it_in_memory(kimi_linear, tmp_path):
    oracle = adapters.base_model(kimi_linear)
    check(kimi_linear, oracle)
    assert any("forget_gate" in name for name in oracle.state_dict())
    check(resaved(kimi_linear, tmp_path, oracle.state_dict()), oracle, max_num_batched_tokens=7, kernels="reference")


def test_kimi_linear_with_an_adapter_from_peft(kimi_linear, tmp_path):
    modules = [*adapters.ATTENTION, *adapters.MLP, "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "b_proj"]
    oracle = adapters.adapted(adapters.base_model(kimi_linear), tmp_path, target_modules=modules)
    with LLM(kimi_linear, enable_lora=True, **SETTINGS) as llm:
        [output] = llm.generate(PROMPT, greedy(), lora_request=adapters.lora_request(tmp_path))
    assert_matches(output.outputs[0].reply, oracle, TOLERANCE)


def test_k3_in_chunks_on_the_gpus_floor(kimi_k3):
    check(kimi_k3, K3Oracle(kimi_k3), max_num_batched_tokens=16, max_num_seqs=1, kernels="torch")


def test_k3_with_text_and_images(kimi_k3):
    small = picture(45, 71, 1)
    large = picture(280, 140, 2)
    with LLM(kimi_k3, **SETTINGS) as llm:
        text = generate_reply(llm, PROMPT, greedy())
        seen = chat_reply(llm, user(image_part(small), "and", image_part(large)), greedy())
        prompt = llm.get_tokenizer().decode(seen.prompt_token_ids)
    oracle = K3Oracle(kimi_k3)
    assert_matches(text, oracle, TOLERANCE)
    # 200 patches against a limit of 48 scale both sides by sqrt(0.24). The prompt names the size before that.
    assert_matches(seen, oracle, TOLERANCE, **kimi.tower_inputs(([small], small.size), ([large], (137, 68))))
    assert f"and<|media_begin|>image 280x140<|media_content|>{'<|media_pad|>' * 15}<|media_end|><|close|>" in prompt


def test_k3_with_an_adapter_on_every_kind_of_matrix(kimi_k3, tmp_path):
    oracle = K3Oracle(kimi_k3)
    factors = {}
    for name, weight in oracle.tensors.items():
        is_adapted = name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")) and "_res_" not in name
        if is_adapted and name.startswith("model.layers"):
            a = 0.1 * torch.randn(2, weight.shape[1])
            b = 0.1 * torch.randn(len(weight), 2)
            weight += b @ a
            module = f"base_model.model.language_model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    with LLM(kimi_k3, enable_lora=True, **SETTINGS) as llm:
        [output] = llm.generate(PROMPT, greedy(), lora_request=adapters.lora_request(tmp_path))
    assert_matches(output.outputs[0].reply, oracle, TOLERANCE)


def test_k3_reads_its_experts_from_disk_and_asks_the_next_router_with_the_whole_row(kimi_k3, monkeypatch):
    asked = []
    likely = OnDisk._likely
    monkeypatch.setattr("moonlet.layers.experts.on_disk._SLOTS_TO_PREFETCH", 1)
    monkeypatch.setattr(OnDisk, "_likely", lambda layer, token: asked.append(token.shape) or likely(layer, token))
    check(kimi_k3, K3Oracle(kimi_k3), expert_cache=150_000)
    assert set(asked) == {(1, 64)}


@pytest.mark.slow
def test_k3_on_two_stages_of_two_ranks(kimi_k3):
    """The last layer skips most rows of the first request, and none of the one that scores its prompt."""
    with LLM(kimi_k3, tensor_parallel_size=2, pipeline_parallel_size=2, max_num_batched_tokens=16, **SETTINGS) as llm:
        reply = generate_reply(llm, PROMPT, greedy())
        scored = generate_reply(llm, PROMPT, greedy(1, prompt_logprobs=0))
    oracle = K3Oracle(kimi_k3)
    assert_matches(reply, oracle, TOLERANCE)
    wanted = logprobs_from(oracle, PROMPT[:1], PROMPT[1:])[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [each.value for each in scored.prompt_logprobs] == pytest.approx(wanted.tolist(), abs=TOLERANCE)


def test_k3s_engines_add_up_their_experts_before_the_norm(kimi_k3):
    with LLM(kimi_k3, **SETTINGS | SHARED) as llm:
        replies = [generate_reply(llm, PROMPT[:9], greedy(3)), *together(llm, [PROMPT, PROMPT[5:9]], greedy(3))]
    for reply in replies:
        assert_matches(reply, K3Oracle(kimi_k3), TOLERANCE)


def test_both_as_gguf_files(kimi_linear, kimi_k3, tmp_path):
    linear = kimi_hybrids.gguf_decoder(kimi_linear, kimi_hybrids.LINEAR, tensors_of(kimi_linear))
    check(linear.write(tmp_path / "linear" / "model.gguf"), adapters.base_model(kimi_linear))
    k3 = kimi_hybrids.gguf_decoder(kimi_k3, *kimi_hybrids.exact_k3(kimi_k3))
    with LLM(k3.write(tmp_path / "k3" / "model.gguf"), **SETTINGS) as llm:
        reply = chat_reply(llm, "Hi", greedy(), chat_template_kwargs={"thinking": False})
        assert llm.get_tokenizer().decode(reply.prompt_token_ids).endswith("<|open|>response<|sep|>")
    assert_matches(reply, K3Oracle(kimi_k3), TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dsa_config": {"index_topk": 2048}}, "Kimi-K3.1's sparse attention"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"latent_moe_use_norm": False}, "latent_moe_use_norm"),
        ({"linear_attn_config": kimi_hybrids.K3["linear_attn_config"] | {"kda_layers": [1]}}, "list layer 3"),
    ],
)
def test_what_k3_does_not_have_is_refused_by_name(kimi_k3, tmp_path, changes, cause):
    text = json.loads((kimi_k3 / "config.json").read_text())["text_config"]
    settings = EngineConfig.from_flags(model=str(edited(kimi_k3, tmp_path, text_config=text | changes)))
    with pytest.raises(LoadError, match=cause):
        ModelSpec.of(settings).estimate(Policy())


def test_k31_is_refused_with_k3_as_the_nearest(kimi_k3, tmp_path):
    with pytest.raises(LoadError, match=r"KimiK31ForConditionalGeneration.*nearest that it runs is Kimi-K3,"):
        LLM(edited(kimi_k3, tmp_path, architectures=["KimiK31ForConditionalGeneration"]))
