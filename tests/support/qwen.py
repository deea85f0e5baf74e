"""Qwen miniatures, written by `transformers` and so in its newer config spelling, and their oracles' inputs."""

# ruff: noqa: E501

import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.miniatures import randomized, trained_tokenizer, write_json
from tests.support.oracle import assert_matches

ORDINARY = 400
NAMES = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    *("<|video_pad|>", "<|audio_start|>", "<|audio_end|>", "<|audio_pad|>", "<tts_pad>", "<tts_text_bos>"),
    *("<tts_text_eod>", "<tool_call>", "</tool_call>", "<think>", "</think>"),
]
IDS = {name: id for id, name in enumerate(NAMES, ORDINARY)}

# A role is one letter, so that it is one token of the tiny vocabulary.
TEMPLATE = """\
{% set slots = {'image': '<|vision_start|><|image_pad|><|vision_end|>', 'audio': '<|audio_start|><|audio_pad|><|audio_end|>',
                'video': '<|vision_start|><|video_pad|><|vision_end|>'} %}
{% if tools %}<|im_start|>s
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role[0] }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ slots.get(p.type) or p.text }}{% endfor %}{% endif %}\
{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} {{ c.function.arguments }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>a
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"""

CODES, FRAMES = 48, 21


def _decoder(hidden, **sizes):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "num_hidden_layers": 2}
    return heads | {"hidden_size": hidden, "intermediate_size": 64, "max_position_embeddings": 4096} | sizes


def _config(vocabulary):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 3, 3], "interleaved": True}
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    media = {f"{kind}_token_id": IDS[f"<|{kind}_pad|>"] for kind in ("image", "video", "audio")} | {
        "audio_start_token_id": IDS["<|audio_start|>"],
        "vision_start_token_id": IDS["<|vision_start|>"],
        "position_id_per_seconds": 13,
    }
    vision = {"depth": 3, "hidden_size": 144, "num_heads": 2, "intermediate_size": 40, "out_hidden_size": 64}
    audio = {"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 40, "encoder_layers": 2, "output_dim": 64}
    codec = ["pad", "bos", "eos_token", "nothink", "think_bos", "think_eos"]
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=media
        | {
            "text_config": _decoder(
                64, **experts, vocab_size=ORDINARY + 32, num_hidden_layers=4, rope_parameters=dict(rope)
            ),
            "vision_config": vision
            | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25, "patch_size": 16},
            "audio_config": audio
            | {"downsample_hidden_size": 6, "n_window": 50, "n_window_infer": 200, "num_mel_bins": 128},
        },
        talker_config=media
        | {f"codec_{name}_id": CODES + n for n, name in enumerate(codec, 100)}
        | {
            "text_config": _decoder(
                32, **experts, vocab_size=CODES + 1024, shared_expert_intermediate_size=32, rope_parameters=dict(rope)
            ),
            "code_predictor_config": _decoder(32, vocab_size=CODES, num_code_groups=5),
            "num_code_groups": 5,
            "thinker_hidden_size": 64,
            "accept_hidden_layer": 3,
            "speaker_id": {"chelsie": CODES + 200, "ethan": CODES + 201},
            "spatial_merge_size": 2,
        },
        code2wav_config={
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "codebook_size": CODES,
            "num_quantizers": 5,
            "sliding_window": 5,
            "decoder_dim": 32,
            "upsample_rates": [5, 4, 3],
            "upsampling_ratios": [2, 2],
        },
        im_start_token_id=IDS["<|im_start|>"],
        im_end_token_id=IDS["<|im_end|>"],
        tts_pad_token_id=IDS["<tts_pad>"],
        tts_bos_token_id=IDS["<tts_text_bos>"],
        tts_eos_token_id=IDS["<tts_text_eod>"],
        **{f"{role}_token_id": vocabulary[role[0]] for role in ("system", "user", "assistant")},
    )


def _write_tokenizer(folder):
    tokenizer = trained_tokenizer(ORDINARY)
    tokenizer.model.save(str(folder))
    added = {
        str(id): {"content": name, "special": "tool" not in name and "think" not in name} for name, id in IDS.items()
    }
    config = {"added_tokens_decoder": added, "tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    return tokenizer


def _text_config(experts, **changes):
    moe = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if experts else {}
    return _decoder(64, **moe, vocab_size=ORDINARY + 32, num_hidden_layers=3, **changes)


def text(folder, experts=False, **changes):
    _write_tokenizer(folder)
    config = (transformers.Qwen3MoeConfig if experts else transformers.Qwen3Config)(**_text_config(experts, **changes))
    randomized(transformers.AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)
    return folder


def vl(folder, experts=False):
    """The dense one has a tied head, as the small published ones do."""
    _write_tokenizer(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 40, "out_hidden_size": 64}
    config = (transformers.Qwen3VLMoeConfig if experts else transformers.Qwen3VLConfig)(
        text_config=_text_config(experts, rope_parameters=rope),
        vision_config=vision | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25},
        image_token_id=IDS["<|image_pad|>"],
        video_token_id=IDS["<|video_pad|>"],
        tie_word_embeddings=not experts,
    )
    randomized(transformers.AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(folder)
    for name, pixels in ("preprocessor", 40 * 32 * 32), ("video_preprocessor", 6 * 6 * 32 * 32):
        write_json(folder / f"{name}_config.json", {"size": {"shortest_edge": 3136, "longest_edge": pixels}})
    return folder


def omni(folder):
    tokenizer = _write_tokenizer(folder)
    model = randomized(transformers.Qwen3OmniMoeForConditionalGeneration(_config(tokenizer.get_vocab())))
    with torch.no_grad():
        model.code2wav.decoder[-1].conv.weight *= 2**-9  # keeps the wave clear of the clamp
        model.code2wav.decoder[-1].conv.bias.zero_()
        model.talker.codec_head.weight[CODES + 102] = 0  # greedy speech never ends before its limit
    model.bfloat16().save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"min_pixels": 3136, "max_pixels": 40 * 32 * 32})
    write_json(folder / "generation_config.json", {"talker_max_new_tokens": FRAMES})
    return folder


def oracle(folder):
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    model.talker.config.audio_config = model.thinker.config.audio_config  # it reads this for sound, but lacks it
    return model


def images(*pictures, low=3136, high=40 * 32 * 32):
    sizes = {"patch_size": 16, "size": {"shortest_edge": low, "longest_edge": high}}
    processor = Qwen2VLImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3, **sizes)
    return dict(processor(list(pictures), return_tensors="pt"))


def video(frames, seconds_per_pair):
    """The image processor repeats each frame; a pair takes one copy from each of two."""
    each = images(*frames, low=3136, high=786432)
    values = each["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, 256)[..., 0, :].permute(0, 2, 3, 1, 4)
    grid = torch.tensor([[len(frames) // 2, *each["image_grid_thw"][0, 1:]]])
    return {
        "pixel_values_videos": values.reshape(-1, 1536),
        "video_grid_thw": grid,
        "video_second_per_grid": torch.tensor([seconds_per_pair]),
    }


def sound(samples):
    extract = transformers.WhisperFeatureExtractor(feature_size=128)
    features = extract(samples / 32768, sampling_rate=16000, padding="longest", truncation=False, return_tensors="pt")[
        "input_features"
    ]
    return {"input_features": features, "feature_attention_mask": torch.ones(1, features.shape[2], dtype=torch.long)}


def check(reply, oracle, **inputs):
    mask = torch.ones(1, len(reply.prompt_token_ids) + len(reply.token_ids) - 1, dtype=torch.long)
    oracle.thinker.model.rope_deltas = oracle.thinker.rope_deltas = None
    assert_matches(reply, oracle.thinker, 5e-4, attention_mask=mask, **inputs)
