"""What a request asks of the sampler, and what it gets back for each token."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

from moonlet.common.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS_LENGTH = 16384

# Inclusive bounds. They are vLLM's where it has them, so that its clients' requests stay valid.
_BOUNDS = {
    "n": (1, 16384),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "thinking_token_budget": (-1, math.inf),
    "truncate_prompt_tokens": (-1, math.inf),
    "logprobs": (0, math.inf),
    "prompt_logprobs": (0, math.inf),
}


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # there is only one


class StructuredOutputsParams(dict[str, Any]):
    """vLLM's way to write `structured_outputs`. As over HTTP, its options for whitespace and extra keys do nothing."""

    def __init__(
        self,
        json: str | Mapping[str, Any] | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        disable_any_whitespace: bool = False,
        disable_additional_properties: bool = False,
        whitespace_pattern: str | None = None,
    ) -> None:
        choice = list(choice) if isinstance(choice, tuple) else choice
        super().__init__(json=json, regex=regex, choice=choice, grammar=grammar, json_object=json_object)


@dataclass(kw_only=True)
class SamplingParams:
    """How to pick tokens and when to stop. The names and their meanings are vLLM's.

    `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` default to the checkpoint's
    advice, and otherwise to having no effect. `max_tokens` defaults to the rest of the context.
    """

    n: int = 1  # replies to each prompt
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    priority: int = 0  # lower starts sooner, under `--scheduling-policy priority`
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()

    structured_outputs: Mapping[str, Any] | None = None  # one of json, json_object, regex, choice and grammar
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None  # keep this many from the end; -1 for as many as fit

    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect with a byte-level tokenizer, in vLLM either
    detokenize: bool = True  # or else `CompletionOutput.text` is empty
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    def __post_init__(self) -> None:
        # vLLM's scripts write None for these.
        self.logit_bias, self.bad_words = self.logit_bias or {}, self.bad_words or ()
        self.stop, self.stop_token_ids = self.stop or (), () if self.stop_token_ids is None else self.stop_token_ids
        for name, (low, high) in _BOUNDS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise RequestError(f"must be {allowed}, not {value}", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("each bias must be between -100 and 100", "logit_bias")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("must not be empty", "allowed_token_ids")
        if sum(map(len, self.bad_words)) > MAX_BAD_WORDS_LENGTH:
            raise RequestError(f"at most {MAX_BAD_WORDS_LENGTH} characters in all", "bad_words")
        if len(self.stop_strings) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop_strings):
            raise RequestError(f"at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters", "stop")

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> list[str]:
        return [string for string in ([self.stop] if isinstance(self.stop, str) else self.stop) if string]


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one position, before temperature, penalties and biases."""

    value: float  # of the token at this position
    rank: int  # 1 for the likeliest token
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first
