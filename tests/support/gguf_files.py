"""GGUF copies of the miniatures, arranged as llama.cpp's converter does, under the names that `gguf` gives them."""

import base64
import json
import re
import shutil
from dataclasses import dataclass, field
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moonlet.weights.files import Files
from moonlet.weights.gguf.checkpoint import GgufCheckpoint
from moonlet.weights.gguf.header import read_header


@dataclass
class Contents:
    architecture: str
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # floats, or a type and its bytes

    def write(self, path, alignment=None, **splitting):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            if value not in (None, []):
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            type, data = tensor if isinstance(tensor, tuple) else (None, tensor.float().contiguous().numpy())
            writer.add_tensor(name, data, raw_dtype=type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def header_of(path):
    with path.open("rb") as file:
        return read_header(file, path, path.stat().st_size)


def opened(path, choice=None, mmproj=None):
    folder, choice = (path, choice) if path.is_dir() else (path.parent, path.name)
    return GgufCheckpoint(Files(path.name, folder), choice, mmproj)


def random_blocks(type, shape, peaks=(0, 1e30)):
    """Any bytes are a block. These are ones whose largest weight lies between the `peaks`."""
    pool = _pool(type, peaks)
    chosen = torch.randint(len(pool), (*shape[:-1], shape[-1] // gguf.GGML_QUANT_SIZES[type][0]))
    return pool[chosen.numpy()].reshape(*shape[:-1], -1)


@cache
def _pool(type, peaks):
    size = (10_000 if peaks[0] else 1000, gguf.GGML_QUANT_SIZES[type][1])
    blocks = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    if type == gguf.GGMLQuantizationType.NVFP4:
        blocks[:, :4] &= 127  # its scales have no sign
    with np.errstate(all="ignore"):
        peak = np.abs(gguf.dequantize(blocks, type)).max(1)
    return blocks[(peaks[0] <= peak) & (peak <= peaks[1])]


def decoder(folder, tensors=None):
    """The file that holds a miniature's text model."""
    config = _text_config(folder)
    architecture = _architecture(config)
    keys = {f"{architecture}.{key}": value for key, value in _keys(config, architecture).items()}
    tensors = _decoder_tensors(tensors or _load(folder), config, architecture)
    return Contents(architecture, keys | vocabulary(folder, config["vocab_size"]), tensors)


def quantized(folder, exact, types):
    """A decoder whose matrices are random blocks of the first type whose pattern fits their name.

    `exact` becomes the same model in the maker's layout.
    """
    tensors = _load(folder)
    sizes = [tensor.numel() for tensor in tensors.values()]
    weights = torch.cat([tensor.float().flatten() for tensor in tensors.values()])

    def shaped(values):
        return {name: part.view_as(tensors[name]) for name, part in zip(tensors, values.split(sizes), strict=True)}

    contents = decoder(folder, shaped(torch.arange(len(weights))))  # so each weight's place can be traced
    for name, places in contents.tensors.items():
        type = next(type for pattern, type in types.items() if re.search(pattern, name))
        if places.ndim == 1 or "ffn_gate_inp" in name:
            contents.tensors[name] = weights[places]
        else:
            contents.tensors[name] = type, (blocks := random_blocks(type, places.shape, peaks=(0.03, 0.2)))
            weights[places] = torch.from_numpy(gguf.dequantize(blocks, type))
    shutil.copytree(folder, exact, ignore=shutil.ignore_patterns("*safetensors*"))
    save_file({name: tensor.clone() for name, tensor in shaped(weights).items()}, exact / "model.safetensors")
    return contents


def vocabulary(folder, size):
    config = _json(folder, "tokenizer_config.json")
    added = {int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()}
    if saved := _json(folder, "tokenizer.json"):
        pre, ids, merges = "gpt-2", saved["model"]["vocab"], [" ".join(pair) for pair in saved["model"]["merges"]]
        added |= {entry["id"]: entry for entry in saved["added_tokens"]}
    elif ids := _json(folder, "vocab.json"):
        pre, merges = "qwen2", (folder / "merges.txt").read_text().splitlines()[1:]
    else:
        lines, letters = map(str.split, (folder / "tiktoken.model").read_text().splitlines()), bytes_to_unicode()
        ids = {"".join(map(letters.get, base64.b64decode(token))): int(rank) for token, rank in lines}
        pre, merges = "kimi-k2", ["t h"]
        added = {id: entry | {"special": True} for id, entry in added.items()}
    known = {id: (token, gguf.TokenType.NORMAL) for token, id in ids.items()}
    for id, entry in added.items():
        known[id] = entry["content"], gguf.TokenType.CONTROL if entry["special"] else gguf.TokenType.USER_DEFINED
    tokens, types = zip(*(known.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(size)), strict=True)
    jinja = folder / "chat_template.jinja"
    template = jinja.read_text() if jinja.exists() else (_json(folder, "chat_template.json") or config)["chat_template"]
    keys = {"model": "gpt2", "pre": pre, "tokens": [*tokens], "token_type": [*map(int, types)], "merges": merges}
    keys["eos_token_id"] = tokens.index(config["eos_token"])
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def mmproj(folder, projector, **keys):
    """`keys` are under `clip.vision`, with dots as two underscores."""
    config, images = _json(folder, "config.json"), _json(folder, "preprocessor_config.json")
    config = config.get("thinker_config", config)
    heads = next(value for key, value in config["vision_config"].items() if key.endswith("_heads"))
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    keys |= {"attention.head_count": heads, "projection_dim": config["text_config"]["hidden_size"]}
    keys |= {key: images.get(key, [0.5] * 3) for key in ("image_mean", "image_std")}
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    if audio := config.get("audio_config"):
        keys |= {"clip.audio.attention.head_count": audio["encoder_attention_heads"], "clip.audio.num_mel_bins": 128}
    keys["clip.vision.projector_type" if audio else "clip.projector_type"] = projector

    tensors, taps = {}, config["vision_config"].get("deepstack_visual_indexes")
    for name, tensor in _load(folder).items():
        if re.search("vis(ion|ual)|projector|connector|audio_tower", name):
            tensors |= _tower_tensors(
                re.sub(r"^(thinker|model(?=\.visual))\.", "", name), tensor, projector, heads, taps
            )
    return Contents("clip", keys, tensors | ({"a.position_embd.weight": torch.ones(4, 4)} if audio else {}))


def _tower_tensors(name, tensor, projector, heads, taps):
    kind = name.rpartition(".")[2]
    if found := re.search(r"merger(?:_list\.(\d+))?\.(.*)\.", name):
        part = {"ln_q": 0, "norm": 0, "mlp.0": 1, "linear_fc1": 1, "mlp.2": 2, "linear_fc2": 2}[found[2]]
        if found[1]:
            return {f"v.deepstack.{taps[int(found[1])]}.{('norm', 'fc1', 'fc2')[part]}.{kind}": tensor}
        return {f"{('v.post_ln', 'mm.0', 'mm.2')[part]}.{kind}": tensor}
    if tensor.ndim == 5:
        return {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
    if "wqkv" in name and projector == "kimivl":
        return {
            _tower_name(name.replace("wqkv", f"w{n}")): part for n, part in zip("qkv", tensor.chunk(3), strict=True)
        }
    if "wqkv" in name:
        q, k, v = tensor.chunk(3)
        tensor = torch.cat([*(x.unflatten(0, (heads, -1, 2, 2)).transpose(1, 2).flatten(0, 3) for x in (q, k)), v])
    elif "pos_emb" in name and projector == "kimivl":
        tensor = tensor.flatten(0, 1)
    elif "conv2d" in name and kind == "bias":
        tensor = tensor[:, None, None]
    return {_tower_name(name.replace("proj.2", "proj.linear_2").replace("proj.0", "proj.linear_1")): tensor}


def _tower_name(name):
    return _name(gguf.MODEL_ARCH.MMPROJ, name)


def _name(architecture, name):
    return _names(architecture).get_name(name, (".weight", ".bias")) or pytest.fail(f"gguf has no name for {name}")


@cache
def _names(architecture):
    return gguf.get_tensor_name_map(architecture, 8)


def _decoder_tensors(stored, config, architecture):
    tensors, stacks, heads = {}, {}, config["num_attention_heads"]
    for name, tensor in stored.items():
        if re.search("vis(ion|ual)|projector|connector|audio_tower|talker|code2wav|inv_freq", name):
            continue
        name = re.sub(r"thinker\.|language_model\.|text_model\.", "", name).replace(
            "correction_bias", "correction.bias"
        )
        if expert := re.search(r"experts\.(\d+)\.", name):
            stacks.setdefault(name.replace(expert[0], "experts."), {})[int(expert[1])] = tensor
        elif "input_linear" in name:
            names = (name.replace("block_sparse_moe.input_linear", f"mlp.experts.{n}_proj") for n in ("gate", "up"))
            tensors |= zip(names, tensor.chunk(2, dim=1), strict=True)
        elif "kv_b_proj" in name:
            k, v = tensor.unflatten(0, (heads, -1)).split([config["qk_nope_head_dim"], config["v_head_dim"]], dim=1)
            tensors |= {name.replace("kv_b", "k_b"): k.mT, name.replace("kv_b", "v_b"): v}
        elif architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
            count = heads if "q_proj" in name else config["num_key_value_heads"]
            tensors[name] = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        else:
            tensors[name] = tensor
    tensors |= {name: torch.stack([stack[n] for n in range(len(stack))]) for name, stack in stacks.items()}
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return {_name(kind, name): tensor for name, tensor in tensors.items()}


def _architecture(config):
    if "kv_lora_rank" in config:
        return "deepseek2"
    if "logits_scaling" in config:
        return "granitemoe"
    if "qwen3" in config["model_type"]:
        return f"qwen3{'vl' * ('mrope_section' in _rope(config))}{'moe' * ('moe_intermediate_size' in config)}"
    return "llama"


def _keys(config, architecture):
    rope, get = _rope(config), config.get
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.scale": get("attention_multiplier"),
        "embedding_scale": get("embedding_multiplier"),
        "residual_scale": get("residual_multiplier"),
        "logit_scale": get("logits_scaling"),
        "expert_count": get("num_local_experts") or get("num_experts") or get("n_routed_experts"),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_sections": ("mrope_section" in rope and [*rope["mrope_section"], 0]) or None,
        "rope.scaling.type": "yarn" if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0) or None,
    }
    if architecture != "deepseek2":
        return keys
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 2,
    }


def _rope(config):
    return {"rope_theta": config.get("rope_theta")} | (config.get("rope_scaling") or config.get("rope_parameters", {}))


def _text_config(folder):
    config = _json(folder, "config.json")
    config = config.get("thinker_config", config)
    return config.get("text_config", config)


def _load(folder):
    """A quantized miniature keeps its exact weights for the oracle."""
    folder = folder / "oracle" if list(folder.glob("oracle/*.safetensors")) else folder
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def _json(folder, name):
    return json.loads((folder / name).read_text()) if (folder / name).exists() else {}
