"""Puts Qwen3-Omni's parts together."""

from functools import partial

import torch

from moonlet.layers.vocabulary import Embedding
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Encoder, Network, Wanted
from moonlet.models.qwen.audio_tower import AudioTower
from moonlet.models.qwen.config import image_config, thinker_config
from moonlet.models.qwen.talker import OmniSpeech
from moonlet.models.qwen.vision_tower import OMNI_NAMES, VisionTower
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader

_UNSHARED = {"shared_expert_intermediate_size": 0}  # only the talker has a shared expert


def omni_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config, thinker = thinker_config(checkpoint), load.at("thinker")
    speaks = (
        wanted.speech and checkpoint.config.get("enable_audio_output", True) and checkpoint.config.get("talker_config")
    )
    aux_layer = checkpoint.config["talker_config"]["accept_hidden_layer"] if speaks else None
    deepstack = len(config["vision_config"]["deepstack_visual_indexes"])
    decoder = gqa_decoder(
        config["text_config"] | _UNSHARED, thinker, qk_norm=True, tied=False, aux_layer=aux_layer, deepstack=deepstack
    )

    encoders, blanks, encoder_bytes = dict[str, Encoder](), {}, 0
    if towers := wanted.towers(thinker, "visual.", "audio_tower."):
        audio = AudioTower(config["audio_config"], towers.at("audio_tower"))
        vision = VisionTower(config["vision_config"], image_config(checkpoint), towers.at("visual"), OMNI_NAMES)
        encoders = {"image": vision, "audio": audio, "brief audio": partial(audio, padded=False)}
        blanks = {
            "image": vision.blank,
            "audio": torch.zeros(audio.framing.chunk, config["audio_config"]["num_mel_bins"]),
        }
        encoder_bytes = vision.working_bytes  # half a minute of sound needs less than the largest image
    if not (speaks and load.rank.leads):
        load.ignore("talker.", "code2wav.")
        return Network(decoder, encoders, encoder_bytes=encoder_bytes, blanks=blanks)

    words = decoder.embed
    if load.rank.tp_size > 1:  # the talker runs on this rank alone, and so needs the whole table
        words = Embedding(
            thinker.unsharded().as_duplicate(), "model.embed_tokens", decoder.config.vocabulary, decoder.config.hidden
        )
    return Network(decoder, encoders, OmniSpeech(checkpoint, load.unsharded(), words), encoder_bytes, blanks)
