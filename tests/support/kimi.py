"""Kimi miniatures in the published layout, and the same weights in `transformers`."""

import base64
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from moonlet.inputs.chat.tokenizer import JsonTokenizer
from tests.support.miniatures import trained_tokenizer, write_json

RANKS = 400
# With gaps between the ids, as in the real files. The call and think markers are not special.
ADDED = {
    "[EOS]": 1, "<|im_end|>": 2, "<|im_start|>": 3, "<|im_middle|>": 17,
    "<|media_begin|>": 18, "<|media_content|>": 19, "<|media_end|>": 20, "<|media_pad|>": 21,
}  # fmt: skip
MARKERS = {
    "<|tool_calls_section_begin|>": 11, "<|tool_calls_section_end|>": 12, "<|tool_call_begin|>": 13,
    "<|tool_call_argument_begin|>": 14, "<|tool_call_end|>": 15, "<think>": 22, "</think>": 23,
}  # fmt: skip
PAD = RANKS + ADDED["<|media_pad|>"]

VL_TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>\
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{% if m.tool_call_id %}[{{ m.tool_call_id }}]{% endif %}\
{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
{{ {'image': '<|media_pad|>', 'video': '<|kimi_k25_video_placeholder|>'}.get(p.type) or p.text }}\
{% endfor %}{% endif %}\
{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }} {{ c.function.arguments }}{% endfor %}<|im_end|>\
{% endfor %}<|im_start|>assistant<|im_middle|>"""
K2_TEMPLATE = (
    "{{ tools_ts_str or (tools | tojson if tools else '') }}"
    + VL_TEMPLATE
    + "<think>{{ '</think>' if thinking is false }}"
)

TEXT = {
    "vocab_size": RANKS + 256,
    "max_position_embeddings": 4096,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.4,
    "rms_norm_eps": 1e-4,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}
TOWER = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 50, "num_hidden_layers": 2}  # heads of 72


def _weights(text):
    generator, tensors = torch.Generator().manual_seed(0), {}

    def add(name, *shape, bias=False, gain=1.0):
        noise = torch.randn(shape, generator=generator)
        values = 1 + 0.2 * noise if len(shape) == 1 else noise * gain * noise[0].numel() ** -0.5
        tensors[f"{name}.weight"] = values.bfloat16()
        if bias:
            tensors[f"{name}.bias"] = (0.2 * torch.randn(shape[0], generator=generator)).bfloat16()

    def mlp(name, width):
        add(f"{name}.gate_proj", width, 64), add(f"{name}.up_proj", width, 64), add(f"{name}.down_proj", 64, width)

    add("language_model.model.embed_tokens", text["vocab_size"], 64, gain=8)
    add("language_model.lm_head", text["vocab_size"], 64), add("language_model.model.norm", 64)
    for n in range(3):
        at = f"language_model.model.layers.{n}"
        add(f"{at}.input_layernorm", 64), add(f"{at}.post_attention_layernorm", 64)
        if rank := text["q_lora_rank"]:
            add(f"{at}.self_attn.q_a_proj", rank, 64, gain=0.003), add(f"{at}.self_attn.q_a_layernorm", rank)
        add(f"{at}.self_attn.{'q_b_proj' if rank else 'q_proj'}", 3 * 40, rank or 64)
        add(f"{at}.self_attn.kv_a_proj_with_mqa", 48, 64), add(f"{at}.self_attn.kv_a_layernorm", 32)
        tensors[f"{at}.self_attn.kv_a_proj_with_mqa.weight"][:32] *= 2**-8  # so small that the inner norms' eps matters
        add(f"{at}.self_attn.kv_b_proj", 3 * 56, 32), add(f"{at}.self_attn.o_proj", 64, 3 * 32)
        if n == 0:
            mlp(f"{at}.mlp", 96)
            continue
        add(f"{at}.mlp.gate", 12, 64), mlp(f"{at}.mlp.shared_experts", 128)
        tensors[f"{at}.mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(12, generator=generator)
        for expert in range(12):
            mlp(f"{at}.mlp.experts.{expert}", 64)

    add("vision_tower.patch_embed.proj", 144, 3, 14, 14, bias=True)
    (
        add("vision_tower.patch_embed.pos_emb", 5, 5, 144, gain=20),
        add("vision_tower.encoder.final_layernorm", 144, bias=True),
    )
    for n in range(2):
        shapes = {
            "norm0": [144],
            "norm1": [144],
            "wqkv": [432, 144],
            "wo": [144, 144],
            "mlp.fc0": [50, 144],
            "mlp.fc1": [144, 50],
        }
        for name, shape in shapes.items():
            add(f"vision_tower.encoder.blocks.{n}.{name}", *shape, bias=True, gain=2)
    for name, shape in {"pre_norm": [144], "proj.0": [576, 576], "proj.2": [64, 576]}.items():
        add(f"mm_projector.{name}", *shape, bias=True, gain=2)
    return tensors


def pack(weight, bits, group):
    """As compressed-tensors stores a matrix, and the values that this stands for."""
    groups = weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)).bfloat16()
    levels = (groups / scales).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    fields = (levels.flatten(1).long() + 2 ** (bits - 1)).unflatten(1, (-1, 32 // bits))
    words = (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.uint32).view(torch.int32)
    stored = {"weight_packed": words, "weight_scale": scales[..., 0], "weight_shape": torch.tensor(weight.shape).int()}
    return stored, (levels * scales.float()).flatten(1)


def _fp8(weight):
    scales = 2.0 ** -torch.arange(6.0, 10).view(2, 2)  # blocks of 48 by 48, so the last ones are partial
    factors = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[:64, :64]
    values = (weight.float() / factors).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * factors


def compressed(bits=4, group=32, **weights):
    weights = {"num_bits": bits, "group_size": group, "symmetric": True, "type": "int"} | weights
    ignore = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj", "re:.*lm_head"]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"g": {"weights": weights}},
        "ignore": ignore,
    }


FORMATS = {
    "int4": (compressed(), lambda weight: pack(weight, 4, 32)),
    "int8": (compressed(8, 64), lambda weight: pack(weight, 8, 64)),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, _fp8),
}


def _write_tokenizer(folder, added, template):
    ordinary = JsonTokenizer(trained_tokenizer(RANKS))
    lines = [f"{base64.b64encode(ordinary.bytes_of(rank)).decode()} {rank}\n" for rank in range(RANKS)]
    (folder / "tiktoken.model").write_text("".join(lines))
    entries = {str(RANKS + offset): {"content": name, "special": name in ADDED} for name, offset in added.items()}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": entries, "eos_token": "[EOS]"})
    (folder / "chat_template.jinja").write_text(template)


def _write_shards(folder, tensors):
    files = {name: f"model-0000{index % 3}-of-000003.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def vl(folder):
    renames = {"mm_projector": "multi_modal_projector", "proj.0": "linear_1", "proj.2": "linear_2"}
    exact, tensors = _weights(TEXT), {"language_model.model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    for name, tensor in exact.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    write_json(folder / "preprocessor_config.json", {"in_token_limit": 48, "pad_input": True})
    _write_tokenizer(folder, ADDED | {"<|media_start|>": 18}, VL_TEMPLATE)
    return _finish(folder, "KimiVLForConditionalGeneration", TEXT, TOWER, tensors, exact)


def k2(folder, format="int4"):
    text, (quantization, store) = TEXT | {"q_lora_rank": 32, "rope_scaling": YARN}, FORMATS[format]
    exact = _weights(text)
    tensors = dict(exact)
    for name in [name for name in exact if ".experts." in name]:
        stored, exact[name] = store(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
    limits = {"in_patch_limit": 48, "patch_limit_on_one_side": 20, "in_patch_limit_each_frame": 24}
    write_json(
        folder / "preprocessor_config.json",
        {"media_proc_cfg": limits | {"sample_fps": 2.0, "temporal_merge_kernel_size": 4}},
    )
    _write_tokenizer(folder, ADDED | MARKERS, K2_TEMPLATE)
    tower = {f"vt_{key}": value for key, value in TOWER.items()}
    return _finish(
        folder, "KimiK25ForConditionalGeneration", text | {"quantization_config": quantization}, tower, tensors, exact
    )


def text_only(folder, added=MARKERS):
    """As Kimi-K2 and Moonlight are laid out. A further layer, for drafting, is not part of the model."""
    config = TEXT | {"q_lora_rank": 32, "rope_scaling": YARN, "num_nextn_predict_layers": 1}
    tensors = {name.removeprefix("language_model."): t for name, t in _weights(config).items() if "language" in name}
    _write_shards(folder, tensors | {"model.layers.3.enorm.weight": torch.ones(64)})
    _write_tokenizer(folder, {name: n for name, n in ADDED.items() if "media" not in name} | added, VL_TEMPLATE)
    write_json(
        folder / "config.json", config | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    )
    return folder


def _finish(folder, architecture, text, tower, tensors, exact):
    vision = tower | {"patch_size": 14, "merge_kernel_size": [2, 2], "init_pos_emb_height": 5, "init_pos_emb_width": 5}
    write_json(folder / "config.json", {"architectures": [architecture], "text_config": text, "vision_config": vision})
    write_json(folder / "generation_config.json", {"eos_token_id": [RANKS + ADDED["[EOS]"]]})
    _write_shards(folder, tensors)
    (folder / "oracle").mkdir()
    save_file({name: tensor.float() for name, tensor in exact.items()}, folder / "oracle" / "model.safetensors")
    return folder


def oracle(folder):
    """Kimi-VL is K2.5's tower on the same decoder, so one class serves for both."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text.pop("quantization_config", None)
    config = transformers.Kimi_K25Config(
        text_config=text | {"model_type": "deepseek_v3"},
        vision_config=TOWER | {"pos_emb_height": 5, "pos_emb_width": 5},
        projection_hidden_size=144,
        image_token_id=PAD,
        tie_word_embeddings=False,
    )
    config.save_pretrained(folder / "oracle")
    model, report = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(
        folder / "oracle", config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def tower_inputs(*items):
    """Each item is its frames and the size to shrink them to."""
    values, grids = [], []
    for frames, size in items:
        canvas = Image.new("RGB", [-(-side // 28) * 28 for side in size])
        for frame in frames:
            canvas.paste(frame.resize(size, Image.Resampling.BICUBIC))
            pixels = torch.tensor(np.asarray(canvas)).permute(2, 0, 1) / 127.5 - 1
            values.append(torch.nn.functional.unfold(pixels, 14, stride=14).T.view(-1, 3, 14, 14))
        grids.append([len(frames), canvas.height // 14, canvas.width // 14])
    return {"pixel_values": torch.cat(values), "image_grid_thw": torch.tensor(grids)}
