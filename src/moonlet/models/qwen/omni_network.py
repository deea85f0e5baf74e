"""Puts Qwen3-Omni's parts together: the thinker with its two encoders, and the parts that speak."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from moonlet.layers.vocabulary import Embedding
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen.audio_encoder import QwenAudioEncoder
from moonlet.models.qwen.config import QwenImageProcessor, thinker_config
from moonlet.models.qwen.speech_config import TalkerGenerationConfig, speech_config
from moonlet.models.qwen.talker import OmniSpeech
from moonlet.models.qwen.vision_encoder import OMNI_NAMES, QwenVisionEncoder
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def omni_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = thinker_config(checkpoint)
    speech = speech_config(checkpoint) if wanted.speech else None
    thinker = load.at("thinker")
    decoder = gqa_decoder(
        structs.replace(config.text_config, shared_expert_intermediate_size=0),  # only the talker has a shared expert
        thinker,
        qk_norm=True,
        tied=False,
        aux_layer=speech.talker_config.accept_hidden_layer if speech else None,
        deepstack=len(config.vision_config.deepstack_visual_indexes),
    )
    network = Network(decoder)

    if encoder_load := wanted.encoders(thinker, "visual.", "audio_tower."):
        processor = read_processor(checkpoint, QwenImageProcessor)
        audio = QwenAudioEncoder(config.audio_config, encoder_load.at("audio_tower"))
        vision = QwenVisionEncoder(config.vision_config, processor, encoder_load.at("visual"), OMNI_NAMES)
        network = replace(
            network,
            encoders={"image": vision, "audio": audio, "brief audio": partial(audio, padded=False)},
            blanks={"image": vision.blank, "audio": audio.blank},
            encoder_bytes=vision.working_bytes,  # half a minute of sound needs less than the largest image
        )

    if not (speech and load.rank.leads):
        load.ignore("talker.", "code2wav.")
        return network
    embedding = decoder.embed
    if load.rank.tp_size > 1:  # the talker runs on this rank alone, so it needs the whole table
        whole = thinker.unsharded().as_duplicate()
        embedding = Embedding(whole, "model.embed_tokens", decoder.config.vocabulary, decoder.config.hidden)
    generation = checkpoint.parse(TalkerGenerationConfig, "generation_config.json")
    return replace(network, speech=OmniSpeech(speech, generation, load.unsharded(), embedding))
