"""Text models against `transformers`. This covers `names` and `source`."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from fixtures import gguf_files, kimi
from fixtures.miniatures import DECODER, randomized
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import generate_reply
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy

PROMPT = list(range(30, 70))
WIDE = DECODER | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}

# As in real files, the types differ within a fused product, and are plain where rows do not hold a super-block.
MIXTURES = {
    "qwen3": (
        transformers.Qwen3Config(**WIDE, tie_word_embeddings=True),
        {"embd": Type.Q6_K, "_v|ffn_up": Type.Q5_K, "ffn_down": Type.IQ2_XS, "output": Type.MXFP4, "": Type.Q4_K},
    ),
    "qwen3moe": (
        transformers.Qwen3MoeConfig(**WIDE, **EXPERTS, num_experts=4),
        {"embd": Type.Q2_K, "attn_v|^output": Type.Q6_K, "attn": Type.IQ4_XS, "down": Type.Q3_K, "": Type.Q2_K},
    ),
    "deepseek2": (
        transformers.DeepseekV3Config(
            **kimi.TEXT | WIDE | EXPERTS | LATENT | {"head_dim": 16, "num_key_value_heads": 4, "n_routed_experts": 8},
            rope_scaling=dict(kimi.YARN),
        ),
        {"k_b": Type.Q5_0, "v_b": Type.Q5_1, "q_b": Type.IQ4_NL, "mqa": Type.Q8_0, "exps": Type.Q4_0, "": Type.Q4_K},
    ),
}


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reply(path, **settings):
    with LLM(path, **{"dtype": "float32"} | settings) as llm:
        return generate_reply(llm, PROMPT, greedy())


@pytest.fixture(scope="module", params=MIXTURES)
def mixture(request, llama, tmp_path_factory):
    (config, types), folder = MIXTURES[request.param], tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder / "floats")
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / "floats" / name).write_bytes((llama / name).read_bytes())
    path = gguf_files.quantized(folder / "floats", folder / "exact", types).write(folder / "model.gguf")
    return path, oracle(folder / "exact")


def test_a_quantized_copy_is_exactly_its_weights(mixture):
    assert_matches(reply(mixture[0]), mixture[1])


def test_the_fast_kernels_only_round_its_activations(mixture):
    assert_matches(reply(mixture[0], dtype="auto"), mixture[1], tolerance=0.15)


@pytest.mark.slow
def test_ranks_may_cut_inside_a_super_block(mixture):
    assert_matches(reply(mixture[0], tensor_parallel_size=2), mixture[1])


@pytest.mark.parametrize("mixture", ["qwen3moe", "deepseek2"], indirect=True)
def test_it_stays_near_its_size_on_disk(mixture):
    spec = ModelSpec.of(EngineConfig.from_flags(model=str(mixture[0])))
    stored = sum(record.nbytes for record in gguf_files.header_of(mixture[0]).records.values())
    assert stored <= spec.survey(spec.source(), Policy()).resident_bytes <= 1.12 * stored


@pytest.mark.parametrize("mixture", ["qwen3"], indirect=True)
def test_one_line_names_the_types_that_are_widened(mixture, caplog):
    LLM(mixture[0]).close()
    [line] = [line for line in caplog.messages if "widened" in line]
    assert "IQ2_XS" in line
    assert "MXFP4" not in line


@pytest.mark.parametrize("fused", [False, True], ids=["apart", "fused"])
@pytest.mark.parametrize("name", ["llama", "granite"])
def test_llamas_order_of_rotary_pairs_is_undone(name, fused, request, tmp_path):
    contents = gguf_files.decoder(folder := request.getfixturevalue(name))
    fusions = [("attn_q", "attn_k", "attn_v", "attn_qkv", 0), ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", 1)]
    for *parts, whole, axis in fusions if fused else ():
        for first in [name for name in contents.tensors if f".{parts[0]}." in name]:
            tensors = [contents.tensors.pop(first.replace(parts[0], part)) for part in parts]
            contents.tensors[first.replace(parts[0], whole)] = torch.cat(tensors, axis)
    assert_matches(reply(contents.write(tmp_path / "model.gguf")), oracle(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"pipeline_parallel_size": 2}, {"tensor_parallel_size": 2}], ids=["stages", "ranks"]
)
def test_each_rank_takes_its_own_experts_and_layers(layout, granite, tmp_path):
    path = gguf_files.decoder(granite).write(tmp_path / "model.gguf")
    assert_matches(reply(path, enable_expert_parallel=True, **layout), oracle(granite))


@pytest.mark.parametrize("also_split", [False, True])
def test_older_latent_attention_and_a_draft_layer(also_split, kimi_vl, tmp_path):
    contents = gguf_files.decoder(kimi_vl)
    tensors, keys, take = contents.tensors, contents.keys, dict.get if also_split else dict.pop
    for layer in range(3):
        k, v = (take(tensors, f"blk.{layer}.attn_{name}_b.weight") for name in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = torch.cat((k.mT, v), dim=1).flatten(0, 1)
    keys |= {
        f"deepseek2.attention.{n}_length": keys.pop(f"deepseek2.attention.{n}_length_mla") for n in ("key", "value")
    }
    keys |= {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    tensors["blk.3.nextn.enorm.weight"] = torch.ones(64)
    assert_matches(reply(contents.write(tmp_path / "model.gguf")), kimi.oracle(kimi_vl))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda file: setattr(file, "architecture", "gemma2"), "is Gemma 2 .* nearest that it runs is Gemma 3"),
        (lambda file: file.keys.update({"llama.rope.scaling.type": "longrope"}), "longrope"),
        (lambda file: file.keys.update({"llama.rope.dimension_count": 12}), "turns 12 of a head's 24"),
        (lambda file: file.keys.update({"llama.block_count": "two"}), "do not describe a model"),
        (lambda file: file.keys.update({"tokenizer.ggml.pre": "kimi-k2"}), "Kimi's tokenizer"),
        (lambda file: file.keys.pop("llama.context_length"), "lacks 'context_length'"),
        (lambda file: file.tensors.update({"rope_freqs.weight": torch.ones(5)}), "rope_freqs.weight has shape"),
        (lambda file: file.tensors.update({"blk.0.attn_sinks.weight": torch.ones(4)}), r"blk\.0\.attn_sinks"),
        (lambda file: file.tensors.update({"blk.0.attn_q_norm.weight": torch.ones(24)}), r"0\.self_attn\.q_norm"),
        (lambda file: file.tensors.update({"blk.0.attn_k.weight": torch.ones(7, 96)}), "has 7 rows"),
        (lambda file: file.tensors.pop("blk.1.ffn_up.weight"), r"lacks model\.layers\.1\.mlp\.up_proj"),
    ],
)
def test_what_would_be_nonsense_is_refused_by_name(change, fault, llama, tmp_path):
    change(contents := gguf_files.decoder(llama))
    with pytest.raises(LoadError, match=fault):
        LLM(contents.write(tmp_path / "model.gguf"))
