import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from fixtures import families, hybrids, miniatures
from fixtures.adapters import ATTENTION, MLP, STACKED_EXPERTS, adapted, base_model, lora_request
from fixtures.collector import quick_collections  # noqa: F401
from fixtures.oracle import assert_matches, greedy
from fixtures.waiting import eventually
from moonlet import LLM, LoadError, LoRARequest, RequestError

PROMPT = list(range(30, 70))
FULL = {"r": 3, "rank_pattern": {"k_proj": 7, "layers.1.self_attn.o_proj": 2}, "alpha_pattern": {"v_proj": 20}}


def replies(llm, loras, prompts=None):
    outputs = llm.generate(prompts or [PROMPT] * len(loras), greedy(4), lora_request=loras, use_tqdm=False)
    return [output.outputs[0].reply for output in outputs]


def held_adapters(llm):
    return len(llm._engine.client.core.loaded.workers.worker.adapters._packed)


@pytest.fixture(scope="module")
def granite_adapters(granite, tmp_path_factory):
    """Each folder with PEFT's model. None stands for the base."""
    base = base_model(granite)
    options = {
        "all": FULL
        | {"target_modules": [*ATTENTION, "embed_tokens", "lm_head"], "use_rslora": True}
        | {"target_parameters": [*STACKED_EXPERTS, "router.weight"]},
        "gate_up": {"target_modules": [], "target_parameters": STACKED_EXPERTS[:1]},
        "query": {"target_modules": ["q_proj"]},
    }
    folders = {name: tmp_path_factory.mktemp(name) for name in options}
    return {None: base} | {folders[name]: adapted(base, folders[name], **options[name]) for name in options}


def assert_all_match(llm, adapters):
    loras = [folder and lora_request(folder) for folder in adapters]
    for reply, model in zip(replies(llm, loras), adapters.values(), strict=True):
        assert_matches(reply, model, tolerance=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 13, "max_loras": 1, "max_cpu_loras": 2},
        {"pipeline_parallel_size": 2, "max_num_batched_tokens": 50},
    ],
    ids=["in chunks and one at a time", "pipeline"],
)
def test_adapters_and_the_base_match_peft_in_one_batch(granite, granite_adapters, settings):
    with LLM(granite, dtype="float32", enable_lora=True, **settings) as llm:
        assert_all_match(llm, granite_adapters)
        assert_all_match(llm, granite_adapters)  # now from the prefix cache
        with pytest.raises(LoadError, match=r"holds model\.layers\.1\.unknown"):  # also on a pipeline's last stage
            llm.update_weights({"model.layers.1.unknown.weight": torch.ones(2)})


def test_a_quantized_base_gives_the_same_bits_in_any_batch(granite, granite_adapters):
    loras = [folder and lora_request(folder) for folder in granite_adapters]
    with LLM(granite, quantization="int4") as llm:
        [without_adapters] = replies(llm, [None])
    with LLM(granite, quantization="int4", enable_lora=True, enable_prefix_caching=False) as llm:
        together = replies(llm, loras)
        assert together == [replies(llm, [lora])[0] for lora in loras]
    assert together[0] == without_adapters
    assert len({reply.logprobs[0].value for reply in together}) == len(loras)


def test_latent_attention_and_shared_experts_match_peft_in_both_forms(tmp_path):
    folder = families.glm_flash(tmp_path / "base")
    modules = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    modules += [f"shared_experts.{name}" for name in MLP]
    model = adapted(base_model(folder), tmp_path / "lora", target_modules=modules)
    long_prompt = [30 + index * 7 % 300 for index in range(520)]
    with LLM(folder, dtype="float32", enable_lora=True) as llm:
        lora = lora_request(tmp_path / "lora")
        _, long, short = replies(llm, [None, lora, lora], [PROMPT, long_prompt, PROMPT])
    assert_matches(long, model)
    assert_matches(short, model)


def test_recurrent_layers_match_peft(tmp_path):
    folder = hybrids.qwen3_next(tmp_path / "base")
    modules = ["in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate", *ATTENTION]
    modules += [f"shared_expert.{name}" for name in MLP]
    model = adapted(base_model(folder), tmp_path / "lora", target_modules=modules)
    with LLM(folder, dtype="float32", enable_lora=True, max_num_batched_tokens=32) as llm:
        assert_matches(replies(llm, [None, lora_request(tmp_path / "lora")])[1], model)


def test_experts_with_interleaved_rows_and_biases_match_peft(tmp_path):
    folder = families.gpt_oss(tmp_path / "base")
    model = adapted(families.oracle(folder), tmp_path / "lora", target_modules=[], target_parameters=STACKED_EXPERTS)
    with LLM(folder, dtype="float32", enable_lora=True) as llm:
        assert_matches(replies(llm, [lora_request(tmp_path / "lora")], [PROMPT[:12]])[0], model)


def test_experts_that_are_saved_one_by_one_match_the_merged_weights(granite, tmp_path):
    """transformers stacks its experts now, so the adapter is written as older versions made PEFT write it."""
    model = base_model(granite)
    experts = model.model.layers[1].block_sparse_moe.experts
    width = experts.down_proj.shape[2]
    tensors = {}
    for number in range(1, len(experts.down_proj)):
        weights = *experts.gate_up_proj.data[number].split(width), experts.down_proj.data[number]
        for name, weight in zip(MLP, weights, strict=True):
            rank = 2 if number == 3 else 4
            a = torch.randn(rank, weight.shape[1]) * 0.1
            b = torch.randn(len(weight), rank) * 0.1
            weight += 8 / rank * b @ a
            module = f"base_model.model.model.layers.1.block_sparse_moe.experts.{number}.{name}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    miniatures.write_json(tmp_path / "adapter_config.json", {"r": 4, "rank_pattern": {r"experts\.3\..*": 2}})
    with LLM(granite, dtype="float32", enable_lora=True) as llm:
        assert_matches(replies(llm, [lora_request(tmp_path)])[0], model, tolerance=1e-4)


def test_an_adapter_as_the_model_finds_its_base(llama, tmp_path):
    model = adapted(base_model(llama), tmp_path, target_modules=[*MLP, "lm_head", "embed_tokens"])
    with LLM(tmp_path, dtype="float32") as llm:
        assert_matches(replies(llm, [None])[0], model, tolerance=1e-4)


def test_the_cache_on_disk_goes_by_an_adapters_contents(llama, tmp_path):
    base = base_model(llama)
    adapted(base, tmp_path / "a", target_modules=ATTENTION)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    settings = {"dtype": "float32", "enable_lora": True, "prefix_cache_dir": tmp_path / "pages"}
    with LLM(llama, **settings) as llm:
        replies(llm, [LoRARequest("x", 1, tmp_path / "a")])
    other = adapted(base, tmp_path / "a", seed=1, target_modules=ATTENTION)
    with LLM(llama, **settings) as llm:
        same_name, same_contents = replies(llm, [LoRARequest("x", 1, tmp_path / "a"), lora_request(tmp_path / "copy")])
        assert (same_name.usage.cached_tokens, same_contents.usage.cached_tokens) == (0, 32)
        assert_matches(same_name, other)

        # The core lets go of an adapter that has been replaced.
        replies(llm, [LoRARequest("x", 2, tmp_path / "copy")])
        eventually(lambda: held_adapters(llm) == 2)


def test_an_adapter_loads_after_the_files_of_its_base_are_gone(tmp_path):
    base = families.oracle(families.gemma3(tmp_path / "base", layers=2))
    model = adapted(base, tmp_path / "query", target_modules=r".*language_model.*q_proj")
    adapted(base, tmp_path / "with_table", target_modules=["embed_tokens"])
    with LLM(tmp_path / "base", dtype="float32", enable_lora=True) as llm:
        shutil.rmtree(tmp_path / "base")
        assert_matches(replies(llm, [lora_request(tmp_path / "query")])[0], model)
        with pytest.raises(RequestError, match="save_embedding_layers=False"):
            replies(llm, [lora_request(tmp_path / "with_table")])


def test_an_evicted_adapter_whose_files_have_changed_is_refused(llama, tmp_path):
    base = base_model(llama)
    for name in "ab":
        adapted(base, tmp_path / name, target_modules=["q_proj"])
    with LLM(llama, enable_lora=True, max_cpu_loras=1) as llm:
        replies(llm, [lora_request(tmp_path / "a"), lora_request(tmp_path / "b")])
        adapted(base, tmp_path / "a", seed=1, target_modules=["q_proj"])
        with pytest.raises(RequestError, match="have changed"):
            replies(llm, [lora_request(tmp_path / "a")])


@pytest.mark.slow
def test_an_adapter_that_is_trained_on_a_real_model_matches_peft(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = peft.get_peft_model(base_model(name), peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    prompt = tokenizer.encode("The capital of France is")
    answer = tokenizer.encode(" a small moon")
    tokens = torch.tensor([prompt + answer])
    labels = torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(4):
        model(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    with LLM(name, dtype="float32", enable_lora=True, max_model_len=64) as llm:
        trained, untrained = replies(llm, [lora_request(tmp_path), None], [prompt] * 2)
    assert trained.token_ids[:3] == answer != untrained.token_ids[:3]
    assert_matches(trained, model.eval(), tolerance=1e-4)
