import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import miniatures
from fixtures.adapters import adapted, base_model
from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.adapters import AdapterChecker
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.lora.opening import open_adapter
from moonlet.weights.policy import Policy

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def check(model, adapter, **flags):
    spec = ModelSpec.of(EngineConfig.from_flags(model=str(model), enable_lora=True, **flags))
    return AdapterChecker(spec).read(open_adapter(str(adapter)))


def pair(module, outputs=96, inputs=96):
    return {f"{module}.lora_A.weight": torch.ones(4, inputs), f"{module}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapted(base_model(llama), folder, target_modules=["q_proj", "embed_tokens"])
    return folder


@pytest.fixture
def edited(saved, tmp_path):
    def edit(tensors=(), **config):
        folder = miniatures.edited(saved, tmp_path / "adapter", "adapter_config.json", **config)
        changed = load_file(saved / "adapter_model.safetensors") | dict(tensors)
        kept = {name: tensor for name, tensor in changed.items() if tensor is not None}
        save_file(kept, folder / "adapter_model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (pair(QUERY.replace("layers.0", "layers.2")), {}, "holds .*layers.2.self_attn.q_proj.lora_A.* no place"),
        (pair(QUERY.replace("q_proj", "rotary")), {}, "holds .*rotary.lora_A"),
        ({f"{QUERY}.lora_B.bias": torch.ones(96)}, {}, "holds .*q_proj.lora_B.bias"),
        ({"base_model.model.model.norm.weight": torch.ones(96)}, {}, "holds .*norm.weight"),
        ({"base_model.model.model.embed_tokens.base_layer.weight": torch.ones(420, 96)}, {}, "holds .*embed_tokens"),
        ({f"{QUERY}.lora_A.weight": None}, {}, "holds .*q_proj.lora_B"),
        ({f"{QUERY}.lora_B.weight": None}, {}, "but not .*q_proj.lora_B"),
        ({f"{QUERY}.lora_B.weight": torch.full((96, 4), torch.nan)}, {}, "q_proj.lora_B.* not finite"),
        (pair(QUERY, inputs=64), {}, r"another base: .*q_proj.lora_A.* \[96, 64\]"),
        ({}, {"r": 8}, "gives them rank 8"),
        ({}, {"use_dora": True}, "DoRA"),
        ({}, {"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"alpha_pattern": {"(": 2}}, "pattern"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused_by_name(llama, edited, tensors, config, message):
    with pytest.raises(LoadError, match=message):
        check(llama, edited(tensors, **config))


def test_an_adapter_for_an_encoder_is_refused(smolvlm, tmp_path):
    module = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    save_file(pair(module, 48, 48), tmp_path / "adapter_model.safetensors")
    miniatures.write_json(tmp_path / "adapter_config.json", {"r": 4})
    with pytest.raises(LoadError, match=r"holds .*vision_model"):
        check(smolvlm, tmp_path)


def test_a_base_of_the_same_shapes_is_told_by_its_weights(llama, edited, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    check(llama, edited(base_model_name_or_path=str(copy)))
    miniatures.randomized(base_model(llama), seed=1).save_pretrained(tmp_path / "other")
    with pytest.raises(LoadError, match=r"made for another base, .*other"):
        check(llama, edited(base_model_name_or_path="../other"))


def test_models_on_the_hub_are_found_and_told_apart_by_name(llama, edited, hub):
    hub.publish("someone/Tiny-Instruct-GPTQ-Int4", llama)
    hub.publish("someone/tuned", edited(base_model_name_or_path="maker/Tiny-Instruct"))
    check("someone/Tiny-Instruct-GPTQ-Int4", "someone/tuned")
    with pytest.raises(LoadError, match="another base, maker/Tiny,"):
        check("someone/Tiny-Instruct-GPTQ-Int4", edited(base_model_name_or_path="maker/Tiny"))

    hub.publish("maker/Tiny-Instruct", llama)
    spec = ModelSpec.of(EngineConfig.from_flags(model="someone/tuned"))
    assert (spec.checkpoint.name, spec.checkpoint.adapter.name) == ("maker/Tiny-Instruct", "someone/tuned")


def test_the_plan_counts_the_adapters_of_the_launch_line(llama, saved):
    def planned(**flags):
        spec = ModelSpec.of(EngineConfig.from_flags(model=str(llama), **flags))
        return spec.estimate(Policy.of(spec.settings, gpu=False)).resident_bytes

    numbers = 4 * (2 * (96 + 96) + 420 + 96)  # two layers' queries and the embedding, at rank 4
    assert planned(lora_modules=(f"a={saved}", f"b={saved}")) - planned() == 2 * numbers * torch.bfloat16.itemsize


def test_the_limit_on_the_rank_and_a_damaged_file_are_named(llama, edited):
    folder = edited()
    with pytest.raises(LoadError, match="rank 4, and --max-lora-rank is 2"):
        check(llama, folder, max_lora_rank=2)
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(LoadError, match="cut off"):
        check(llama, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_has_saved_means_the_same(llama, saved, edited, encoding):
    config = edited() / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding, newline="\r\n")
    assert check(llama, config.parent).digest == check(llama, saved).digest
    assert check(llama, edited(lora_alpha=7)).digest != check(llama, saved).digest
