"""Qwen3-Omni's talker and code predictor, and the input that they take from the thinker."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from moonlet.common.sampling import SamplingParams
from moonlet.inputs.prompt import Prompt
from moonlet.layers.basic import Linear
from moonlet.layers.vocabulary import Embedding, Head
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.qwen.code2wav import Code2Wav
from moonlet.models.qwen.speech_config import (
    CodePredictorConfig,
    OmniSpeechConfig,
    TalkerConfig,
    TalkerGenerationConfig,
)
from moonlet.models.speech import Opening, Predictor, Vocoder
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role

_CONTROL_CODES = 1024  # the last ids of the talker's vocabulary
_DEFAULT_VOICE = "ethan"


class TalkerProjection:
    """Maps the thinker's embeddings or hidden states to the talker's width."""

    def __init__(self, load: Loader, config: TalkerConfig) -> None:
        width = config.text_config.dense_width
        self.up = Linear.load(load, "linear_fc1", width, config.thinker_hidden_size, bias=True)
        self.down = Linear.load(load, "linear_fc2", config.text_config.hidden_size, width, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, "silu"))


class OmniSpeech:
    sample_rate = 24000

    def __init__(
        self, config: OmniSpeechConfig, generation: TalkerGenerationConfig, load: Loader, thinker_embedding: Embedding
    ) -> None:
        self._config = config
        self._thinker_embedding = thinker_embedding

        talker_config = config.talker_config
        talker = load.at("talker")
        unquantized = load.with_role(Role.UNQUANTIZED)
        self.talker = gqa_decoder(
            talker_config.text_config, talker, qk_norm=True, tied=False, embedding="codec_embedding", head="codec_head"
        )
        self._from_text = TalkerProjection(unquantized.at("talker.text_projection"), talker_config)
        self._from_media = TalkerProjection(unquantized.at("talker.hidden_projection"), talker_config)
        self.predictor = _code_predictor(talker_config.code_predictor_config, talker.at("code_predictor"))
        self.vocoder: Vocoder = Code2Wav(config.code2wav_config, unquantized.at("code2wav"))

        voices = {name.lower(): code for name, code in talker_config.speaker_id.items()}
        default_first = sorted(voices, key=lambda name: name != _DEFAULT_VOICE)
        self.voices: Mapping[str, int] = {name: voices[name] for name in default_first}

        self.end_code = talker_config.codec_eos_token_id
        control_codes = range(self.talker.config.vocabulary)[-_CONTROL_CODES:]
        self.forbidden: Sequence[int] = [code for code in control_codes if code != self.end_code]
        self.end_of_text = config.tts_eos_token_id
        self.padding = config.tts_pad_token_id
        self.sampling = SamplingParams(
            max_tokens=generation.talker_max_new_tokens,
            temperature=generation.talker_temperature,
            top_k=generation.talker_top_k,
            top_p=generation.talker_top_p,
            repetition_penalty=generation.talker_repetition_penalty,
        )

    def text_rows(self, tokens: Sequence[int]) -> Tensor:
        return self._from_text(self._thinker_embedding.of(list(tokens)))

    def opening(self, prompt: Prompt, aux_states: Tensor, voice: str) -> Opening:
        """Returns the talker's prompt: the user's turns, and then nine rows that open the answer and name the voice.

        `aux_states` has the thinker's hidden state for each media token of the prompt.
        """
        config = self._config
        tokens = list(prompt.tokens)
        turn_starts = [index for index, token in enumerate(tokens) if token == config.im_start_token_id]
        user_turns = [range(a, b) for a, b in pairwise(turn_starts) if tokens[a + 1] == config.user_token_id]
        kept = [index for turn in user_turns for index in turn]

        # The last row has no text yet. The answer's first token is added to it when that is known.
        assistant_header = tokens[turn_starts[-1] : turn_starts[-1] + 3]
        header = [*assistant_header, *[self.padding] * 4, config.tts_bos_token_id]
        text = self.text_rows([*(tokens[index] for index in kept), *header])
        rows = torch.cat((text, torch.zeros_like(text[:1])))
        codes = self._opening_codes(voice)
        rows[-len(codes) :] += self.talker.embed.of(codes)

        media_indices = (index for span in prompt.spans for index in range(span.start, span.stop))
        state_of = {index: number for number, index in enumerate(media_indices)}
        media_rows = [row for row, index in enumerate(kept) if index in state_of]
        if media_rows:
            rows[media_rows] = self._from_media(aux_states[[state_of[kept[row]] for row in media_rows]])
        return Opening(rows, _positions(prompt, user_turns, len(header) + 1), kept)

    def _opening_codes(self, voice: str) -> list[int]:
        config = self._config.talker_config
        return [
            config.codec_nothink_id,
            config.codec_think_bos_id,
            config.codec_think_eos_id,
            self.voices[voice],
            config.codec_pad_id,
            config.codec_bos_id,
        ]


def _positions(prompt: Prompt, turns: Sequence[range], further_rows: int) -> Tensor:
    """Returns `[rows, axes]`. Each turn keeps its inner positions, and follows the turn before it without a gap."""
    if prompt.positions is None:
        original = torch.arange(len(prompt.tokens))[:, None]
    else:
        original = torch.from_numpy(prompt.positions)
    positions = []
    start = 0.0
    for turn in turns:
        positions.append(original[turn.start : turn.stop] - original[turn.start] + start)
        start = float(positions[-1].max()) + 1
    positions.append((torch.arange(further_rows) + start)[:, None].expand(-1, original.shape[1]))
    return torch.cat(positions)


def _code_predictor(config: CodePredictorConfig, load: Loader) -> Predictor:
    """The talker gives a frame's first code. The predictor has a head and an embedding for each of the others."""
    decoder = gqa_decoder(
        config, load, qk_norm=True, tied=False, embedding=None, head=None, vocabulary=config.hidden_size
    )
    groups = range(config.num_code_groups - 1)
    shape = config.vocab_size, config.hidden_size
    heads = [Head(load, f"lm_head.{group}", *shape) for group in groups]
    embeddings = [Embedding(load, f"model.codec_embedding.{group}", *shape) for group in groups]
    sampling = SamplingParams(temperature=1, top_k=50, top_p=0.8)  # no file of the checkpoint has these values
    return Predictor(decoder, heads, embeddings, sampling)
