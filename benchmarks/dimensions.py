"""The sizes of the large models, so that they can be planned, compiled for and timed without their files."""

import json
from pathlib import Path


def _kimi(architecture: str, prefix: str, **text: object) -> dict:
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    grid = {"patch_size": 14, "merge_kernel_size": [2, 2], "init_pos_emb_height": 64, "init_pos_emb_width": 64}
    latent = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return {
        "architectures": [architecture],
        "text_config": {"vocab_size": 163840, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
        | latent
        | text,
        "vision_config": {prefix + key: value for key, value in tower.items()} | grid,
    }


def _qwen(hidden: int, layers: int, heads: int, cached: int, vocabulary: int, **rest: object) -> dict:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary, "head_dim": 128}
    return (
        sizes | {"num_attention_heads": heads, "num_key_value_heads": cached, "max_position_embeddings": 65536} | rest
    )


KIMI_VL = _kimi(
    "KimiVLForConditionalGeneration", "",
    hidden_size=2048, num_hidden_layers=27, num_attention_heads=16, q_lora_rank=None, max_position_embeddings=131072,
    intermediate_size=11264, moe_intermediate_size=1408, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
)  # fmt: skip

_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": [r"re:(?!.*\.experts\.)"],
}
KIMI_K2 = _kimi(
    "KimiK25ForConditionalGeneration", "vt_",
    hidden_size=7168, num_hidden_layers=61, num_attention_heads=64, q_lora_rank=1536, max_position_embeddings=262144,
    intermediate_size=18432, moe_intermediate_size=2048, n_routed_experts=384, n_shared_experts=1,
    num_experts_per_tok=8, quantization_config=_INT4_EXPERTS,
)  # fmt: skip

_MIXTURE = {"num_experts": 128, "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}}
QWEN3_OMNI = {
    "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
    "tts_pad_token_id": 0, "tts_eos_token_id": 0,
    "thinker_config": {
        "position_id_per_seconds": 13,
        "text_config": _qwen(2048, 48, 32, 4, 152064, moe_intermediate_size=768, num_experts_per_tok=8, **_MIXTURE),
        "vision_config": {
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 2048,
            "image_size": 768, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
            "deepstack_visual_indexes": [8, 16, 24],
        },
        "audio_config": {
            "encoder_layers": 32, "d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20,
            "output_dim": 2048, "downsample_hidden_size": 480, "num_mel_bins": 128, "n_window": 50,
            "n_window_infer": 800,
        },
    },
    "talker_config": {
        "text_config": _qwen(
            1024, 20, 16, 2, 3072, intermediate_size=2048, moe_intermediate_size=384, num_experts_per_tok=6,
            shared_expert_intermediate_size=768, **_MIXTURE,
        ),
        "code_predictor_config": _qwen(1024, 5, 16, 8, 2048, intermediate_size=3072, num_code_groups=16),
        "thinker_hidden_size": 2048, "accept_hidden_layer": 24, "speaker_id": {"ethan": 0}, "codec_eos_token_id": 2150,
    },
    "code2wav_config": {
        "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "num_attention_heads": 16,
        "rms_norm_eps": 1e-5, "sliding_window": 72, "codebook_size": 2048, "num_quantizers": 16, "decoder_dim": 1536,
        "upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2],
    },
}  # fmt: skip

MODELS = {"Kimi-VL": KIMI_VL, "Kimi-K2.5": KIMI_K2, "Qwen3-Omni": QWEN3_OMNI}


def shallow(config: dict, layers: int = 2) -> dict:
    """The same widths with few layers."""
    depths = ("num_hidden_layers", "vt_num_hidden_layers", "encoder_layers", "depth")
    return {
        key: shallow(value, layers) if isinstance(value, dict) else layers if key in depths else value
        for key, value in config.items()
    }


def written(config: dict, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
