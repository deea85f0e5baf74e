"""The configs of the parts with which Qwen3-Omni speaks."""

from moonlet.models.decoders.config import TransformerConfig
from moonlet.models.decoders.gqa import GqaTextConfig
from moonlet.models.processor_files import TopK
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.config_schema import (
    JsonConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Probability,
)


class CodePredictorConfig(GqaTextConfig, kw_only=True):
    num_code_groups: PositiveInt


class TalkerConfig(JsonConfig, kw_only=True):
    text_config: GqaTextConfig
    code_predictor_config: CodePredictorConfig
    thinker_hidden_size: PositiveInt
    accept_hidden_layer: NonNegativeInt  # the thinker's layer whose hidden states the talker reads for media
    speaker_id: dict[str, NonNegativeInt]
    codec_bos_id: NonNegativeInt
    codec_eos_token_id: NonNegativeInt
    codec_pad_id: NonNegativeInt
    codec_nothink_id: NonNegativeInt
    codec_think_bos_id: NonNegativeInt
    codec_think_eos_id: NonNegativeInt


class Code2WavConfig(TransformerConfig, kw_only=True):
    num_hidden_layers: PositiveInt
    sliding_window: PositiveInt
    num_quantizers: PositiveInt
    codebook_size: PositiveInt
    decoder_dim: PositiveInt
    upsampling_ratios: list[PositiveInt]
    upsample_rates: list[PositiveInt]


class OmniSpeechConfig(JsonConfig, kw_only=True):
    talker_config: TalkerConfig
    code2wav_config: Code2WavConfig
    im_start_token_id: NonNegativeInt
    user_token_id: NonNegativeInt
    tts_bos_token_id: NonNegativeInt
    tts_eos_token_id: NonNegativeInt
    tts_pad_token_id: NonNegativeInt


class TalkerGenerationConfig(JsonConfig, kw_only=True):
    """The talker's keys in generation_config.json."""

    talker_max_new_tokens: PositiveInt = 4096
    talker_temperature: NonNegativeFloat = 0.9
    talker_top_k: TopK = 50
    talker_top_p: Probability = 1.0
    talker_repetition_penalty: PositiveFloat = 1.05


class _SpeechSwitch(JsonConfig):
    enable_audio_output: bool = True
    talker_config: Config = {}


def speech_config(checkpoint: Checkpoint) -> OmniSpeechConfig | None:
    """Returns None for a checkpoint that does not speak."""
    output = checkpoint.parse(_SpeechSwitch)
    return checkpoint.parse(OmniSpeechConfig) if output.enable_audio_output and output.talker_config else None
