"""However a checkpoint is saved again, its ranks load the same numbers."""

import re

import pytest
import torch
import transformers

from fixtures import kimi, qwen
from fixtures.copies import FORMATS, assert_alike, fp8_blocks, resaved, tensors_of, weights_of
from moonlet import LoadError


def fused(tensors):
    """Each layer's experts as two tensors, outputs first."""
    kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for experts in {name.partition(".experts.")[0] + ".experts." for name in tensors.keys() - kept.keys()}:
        count = sum(name.startswith(experts) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors[f"{experts}{n}.{kind}_proj.weight"] for n in range(count)])
            for kind in ("gate", "up", "down")
        )
        kept |= {f"{experts}gate_up_proj": torch.cat((gate, up), 1), f"{experts}down_proj": down}
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "smolvlm", "omni", "kimi_k2"])
def test_the_names_that_transformers_has_in_memory(family, request, tmp_path):
    folder = request.getfixturevalue(family)
    load = {
        "granite": transformers.GraniteMoeForCausalLM.from_pretrained,
        "smolvlm": transformers.SmolVLMForConditionalGeneration.from_pretrained,
        "omni": qwen.oracle,
        "kimi_k2": kimi.oracle,
    }
    load[family](folder).save_pretrained(tmp_path / "saved", save_original_format=False)
    assert_alike(
        resaved(folder, tmp_path / "model", tensors_of(tmp_path / "saved")), folder, 3 if "kimi" in family else 2
    )


def test_fused_experts_with_the_inputs_first(kimi_vl, tmp_path):
    tensors = {
        name: tensor.mT if ".experts." in name else tensor for name, tensor in fused(tensors_of(kimi_vl)).items()
    }
    assert_alike(resaved(kimi_vl, tmp_path, tensors), kimi_vl, 3)


@pytest.mark.parametrize("turned", [False, True])
def test_fused_experts_in_fp8_with_a_block_that_spans_gate_and_up(turned, kimi_vl, tmp_path):
    tensors, exact = fused(tensors_of(kimi_vl)), fused(tensors_of(kimi_vl))
    for name in [name for name in tensors if ".experts." in name]:
        values, scales, exact[name] = map(
            torch.stack, zip(*(fp8_blocks(m.float(), 48, 48) for m in exact[name]), strict=True)
        )
        tensors |= {name: values.mT if turned else values, f"{name}_scale_inv": scales.mT if turned else scales}
    config = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    copy = resaved(kimi_vl, tmp_path / "copy", tensors, quantization_config=config)
    assert_alike(copy, resaved(kimi_vl, tmp_path / "twin", exact), 3)


def test_granites_experts_quantized_one_by_one(granite, tmp_path):
    tensors, exact, format = tensors_of(granite), tensors_of(granite), FORMATS["awq"]
    for name in [name for name in tensors if "put_linear" in name]:
        kinds, matrices = ["gate", "up"] if "input" in name else ["down"], []
        for index, expert in enumerate(tensors.pop(name)):
            for kind, weight in zip(kinds, expert.chunk(len(kinds)), strict=True):
                stored, matrix = format.quantize(weight.float())
                module = re.sub(r"\w+_linear.weight", f"experts.{index}.{kind}_proj", name)
                tensors |= {f"{module}.{last}": tensor for last, tensor in stored.items()}
                matrices.append(matrix)
        exact[name] = torch.cat(matrices).view(exact[name].shape)
    copy = resaved(granite, tmp_path / "copy", tensors, quantization_config=format.config)
    assert_alike(copy, resaved(granite, tmp_path / "twin", exact))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",  # torch.compile
        lambda name: f"module.{name}",  # data parallelism
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),  # PEFT
        lambda name: name.replace("model.embed_tokens", "lm_head"),  # the other name of a tied pair
    ],
)
def test_the_names_that_trainers_leave(rename, granite, tmp_path):
    tensors = {rename(name): tensor for name, tensor in tensors_of(granite).items()}
    tensors |= {"model.rotary_emb.inv_freq": torch.ones(12), "v_head.summary.weight": torch.ones(1, 96)}
    assert_alike(resaved(granite, tmp_path, tensors), granite)


def test_a_tied_head_that_was_trained_apart_is_used(llama, tmp_path):
    assert_alike(resaved(llama, tmp_path, tensors_of(llama), tie_word_embeddings=True), llama)


def test_a_missing_head_is_not_made_up(llama, tmp_path):
    tensors = {name: tensor for name, tensor in tensors_of(llama).items() if name != "lm_head.weight"}
    with pytest.raises(LoadError, match=r"lacks lm_head\.weight"):
        weights_of(resaved(llama, tmp_path, tensors))


def test_an_adapter_that_was_not_merged_is_not_dropped(llama, tmp_path):
    tensors = tensors_of(llama) | {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 96)}
    with pytest.raises(LoadError, match=r"holds model\.layers\.0\.self_attn\.q_proj\.lora_A"):
        weights_of(resaved(llama, tmp_path, tensors))
