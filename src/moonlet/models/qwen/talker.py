"""Qwen3-Omni's talker and code predictor, and what they take from the thinker."""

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
from moonlet.models.speech import Opening, Predictor, Vocoder
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role

_CONTROL_CODES = 1024  # the top ids of the talker's vocabulary
_DEFAULT_VOICE = "ethan"


class Projection:
    def __init__(self, load: Loader, config: Config) -> None:
        sizes = config["text_config"]
        self.up = Linear.load(load, "linear_fc1", sizes["intermediate_size"], config["thinker_hidden_size"], bias=True)
        self.down = Linear.load(load, "linear_fc2", sizes["hidden_size"], sizes["intermediate_size"], bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, "silu"))


class OmniSpeech:
    sample_rate = 24000

    def __init__(self, checkpoint: Checkpoint, load: Loader, words: Embedding) -> None:
        self._ids, self._words = checkpoint.config, words
        config = self._config = checkpoint.config["talker_config"]
        talker = load.at("talker")
        self.talker = gqa_decoder(
            config["text_config"], talker, qk_norm=True, tied=False, embedding="codec_embedding", head="codec_head"
        )
        self._from_text = Projection(talker.with_role(Role.UNQUANTIZED).at("text_projection"), config)
        self._from_media = Projection(talker.with_role(Role.UNQUANTIZED).at("hidden_projection"), config)
        self.predictor = _predictor(config["code_predictor_config"], talker.at("code_predictor"))
        self.vocoder: Vocoder = Code2Wav(
            checkpoint.config["code2wav_config"], load.with_role(Role.UNQUANTIZED).at("code2wav")
        )

        named = {name.lower(): code for name, code in config["speaker_id"].items()}
        self.voices: Mapping[str, int] = dict(sorted(named.items(), key=lambda voice: voice[0] != _DEFAULT_VOICE))
        self.end_code = config["codec_eos_token_id"]
        control = range(self.talker.config.vocabulary)[-_CONTROL_CODES:]
        self.forbidden: Sequence[int] = [id for id in control if id != self.end_code]
        self.end_of_text, self.padding = self._ids["tts_eos_token_id"], self._ids["tts_pad_token_id"]
        advice = checkpoint.json("generation_config.json")
        self.sampling = SamplingParams(
            max_tokens=advice.get("talker_max_new_tokens", 4096),
            temperature=advice.get("talker_temperature", 0.9),
            top_k=advice.get("talker_top_k", 50),
            top_p=advice.get("talker_top_p", 1.0),
            repetition_penalty=advice.get("talker_repetition_penalty", 1.05),
        )

    def text_rows(self, tokens: Sequence[int]) -> Tensor:
        return self._from_text(self._words.of(list(tokens)))

    def opening(self, prompt: Prompt, aux_states: Tensor, voice: str) -> Opening:
        """The user's turns, and then nine rows that open the answer and name the voice."""
        tokens = list(prompt.tokens)
        given = torch.arange(len(tokens))[:, None] if prompt.positions is None else torch.from_numpy(prompt.positions)
        starts = [index for index, token in enumerate(tokens) if token == self._ids["im_start_token_id"]]
        turns = [range(*pair) for pair in pairwise(starts) if tokens[pair[0] + 1] == self._ids["user_token_id"]]
        kept = [index for turn in turns for index in turn]

        codes = [self._config[f"codec_{name}_id"] for name in ("nothink", "think_bos", "think_eos", "pad", "bos")]
        codes.insert(3, self.voices[voice])
        header = [*tokens[starts[-1] : starts[-1] + 3], *[self.padding] * 4, self._ids["tts_bos_token_id"]]
        text = self.text_rows([*(tokens[index] for index in kept), *header])
        rows = torch.cat((text, torch.zeros_like(text[:1])))
        rows[-len(codes) :] += self.talker.embed.of(codes)

        media = {index: n for n, index in enumerate(i for span in prompt.spans for i in range(span.start, span.stop))}
        if places := [place for place, index in enumerate(kept) if index in media]:
            rows[places] = self._from_media(aux_states[[media[kept[place]] for place in places]])

        # The turns keep their inner positions, and close up over what was left out between them.
        positions, start = [], 0.0
        for turn in turns:
            positions.append(given[turn.start : turn.stop] - given[turn.start] + start)
            start = float(positions[-1].max()) + 1
        positions.append((torch.arange(len(header) + 1) + start)[:, None].expand(-1, given.shape[1]))
        return Opening(rows, torch.cat(positions), kept)


def _predictor(config: Config, load: Loader) -> Predictor:
    later, shape = range(config["num_code_groups"] - 1), (config["vocab_size"], config["hidden_size"])
    return Predictor(
        gqa_decoder(
            config, load, qk_norm=True, tied=False, embedding=None, head=None, vocabulary=config["hidden_size"]
        ),
        [Head(load, f"lm_head.{group}", *shape) for group in later],
        [Embedding(load, f"model.codec_embedding.{group}", *shape) for group in later],
        SamplingParams(temperature=1, top_k=50, top_p=0.8),  # these are in no file
    )
