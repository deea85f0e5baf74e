"""One spelling for the settings that Kimi-VL, K2.5 and `transformers` name differently."""

from moonlet.models.processor_files import processor_config
from moonlet.weights.checkpoint import Checkpoint, Config


def is_k2(checkpoint: Checkpoint) -> bool:
    return "KimiVLForConditionalGeneration" not in checkpoint.config["architectures"]


def vision_config(checkpoint: Checkpoint) -> Config:
    """By Kimi-VL's names. `transformers` may save its own defaults beside K2's values, so these come first."""
    config = checkpoint.config["vision_config"]
    return {
        "projector_ln_eps": checkpoint.config.get("projection_layer_norm_eps", 1e-5),
        **{f"init_{key}": value for key, value in config.items() if key.startswith("pos_emb_")},
        **config,
        **{key.removeprefix("vt_"): value for key, value in config.items() if key.startswith("vt_")},
    }


def image_config(checkpoint: Checkpoint) -> Config:
    """By the names of Moonshot's processor. That of `transformers` has its own, and saves Moonshot's beside them."""
    images, video = processor_config(checkpoint), processor_config(checkpoint, "video_processor")
    renamed = {
        "in_patch_limit": images.get("max_patches"),
        "patch_limit_on_one_side": images.get("size", {}).get("max_height"),
        "in_patch_limit_each_frame": video.get("max_patches"),
        "sample_fps": video.get("fps"),
        "temporal_merge_kernel_size": video.get("temporal_patch_size"),
    }
    defaults = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return (
        defaults | {key: value for key, value in renamed.items() if value} | dict(images.get("media_proc_cfg", images))
    )


def patch_limit(images: Config) -> int:
    return images.get("in_patch_limit") or images.get("in_token_limit", 4096)


def most_patches(images: Config) -> int:
    """In one item, which is an image or a chunk of frames."""
    chunk = (images.get("in_patch_limit_each_frame") or 0) * images.get("temporal_merge_kernel_size", 1)
    return max(patch_limit(images), chunk)
