"""Puts Qwen3-Omni's parts together."""

from functools import partial

from moonlet.models.family import Encoder, Network, Wanted
from moonlet.models.qwen3_omni.audio_tower import AudioTower
from moonlet.models.qwen3_omni.decoders import qwen_decoder
from moonlet.models.qwen3_omni.talker import OmniSpeech
from moonlet.models.qwen3_omni.vision_tower import VisionTower
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config, thinker = checkpoint.config["thinker_config"], load.at("thinker")
    speaks = (
        wanted.speech and checkpoint.config.get("enable_audio_output", True) and checkpoint.config.get("talker_config")
    )
    tap = checkpoint.config["talker_config"]["accept_hidden_layer"] if speaks else None
    decoder = qwen_decoder(config["text_config"], thinker, tap=tap)

    encoders: dict[str, Encoder] = {}
    if towers := wanted.towers(thinker, "visual.", "audio_tower."):
        audio = AudioTower(config["audio_config"], towers.at("audio_tower"))
        vision = VisionTower(config["vision_config"], checkpoint.json("preprocessor_config.json"), towers.at("visual"))
        encoders = {"image": vision, "audio": audio, "brief audio": partial(audio, padded=False)}
    if not speaks:
        load.ignore("talker.", "code2wav.")
    return Network(decoder, encoders, OmniSpeech(checkpoint, load, decoder) if speaks else None)
