"""One spelling for the settings that Kimi-VL and K2 name differently."""

from moonlet.weights.checkpoint import Checkpoint, Config


def is_k2(checkpoint: Checkpoint) -> bool:
    return "vt_hidden_size" in checkpoint.config["vision_config"]


def vision_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config["vision_config"]
    return config | {key.removeprefix("vt_"): value for key, value in config.items() if key.startswith("vt_")}


def image_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.json("preprocessor_config.json")
    return {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | dict(config.get("media_proc_cfg", config))
