"""What a request asks of the sampler, and what it gets back for each token."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from numbers import Integral
from typing import Any, Literal, Self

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

# The keys of `structured_outputs`, each with its types and how an error describes them.
_CONSTRAINTS: dict[str, tuple[tuple[type, ...], str]] = {
    "json": ((str, Mapping), "a JSON schema, as an object or as text"),
    "regex": ((str,), "a string"),
    "choice": ((list, tuple), "a list of strings"),
    "grammar": ((str,), "a string"),
    "json_object": ((bool,), "true or false"),
    "structural_tag": ((str, Mapping), "an object, or its JSON text"),
}
_OPTIONS: dict[str, tuple[tuple[type, ...], str]] = {
    "disable_any_whitespace": ((bool,), "true or false"),
    "disable_additional_properties": ((bool,), "true or false"),
    "whitespace_pattern": ((str,), "a string"),
}


_INTEGER_FIELDS = ("n", "max_tokens", "min_tokens", "top_k", "seed", "priority", "logprobs", "prompt_logprobs")
_BOOLEAN_FIELDS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "detokenize",
)


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything generated so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # there is one output, at the end


@dataclass
class StructuredOutputsParams:
    """The format that an answer must have. The names and their meanings are vLLM's.

    Exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` and `structural_tag` is given. The three options
    apply to JSON, including the JSON inside structural tags.
    """

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    _: KW_ONLY
    param: str = "structured_outputs"  # the request's name for the format, such as `response_format`, for errors

    def __post_init__(self) -> None:
        for name, (types, description) in (_CONSTRAINTS | _OPTIONS).items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, types):
                raise RequestError(f"{name} must be {description}", self.param)
        if len(self._given_constraints()) != 1:
            raise RequestError(f"needs exactly one of {', '.join(_CONSTRAINTS)}", self.param)
        if self.choice is not None and not (self.choice and all(isinstance(choice, str) for choice in self.choice)):
            raise RequestError("choice must be a list of at least one string", self.param)
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError("disable_any_whitespace and whitespace_pattern exclude each other", self.param)

    @classmethod
    def from_dict(cls, given: Mapping[str, Any], param: str = "structured_outputs") -> Self:
        """Reads the object that a request holds. An unknown key is refused, and null counts as absent."""
        given = {key: value for key, value in given.items() if value is not None}
        for key in given:
            if key not in _CONSTRAINTS and key not in _OPTIONS:
                known = ", ".join(_CONSTRAINTS | _OPTIONS)
                raise RequestError(f"has an unknown key {str(key)[:40]!r}; the keys are {known}", param)
        return cls(**given, param=param)

    @property
    def kind(self) -> str:
        """The name of the one constraint that is given."""
        return self._given_constraints()[0]

    def _given_constraints(self) -> list[str]:
        return [name for name in _CONSTRAINTS if getattr(self, name) not in (None, False)]


@dataclass(kw_only=True)
class SamplingParams:
    """How to pick tokens and when to stop. The names and their meanings are vLLM's.

    `temperature`, `top_p`, `top_k`, `min_p` and the penalties default to the server's setting or the checkpoint's
    advice, and otherwise to having no effect. `max_tokens` defaults to the rest of the context.
    """

    n: int = 1  # completions of each prompt
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    priority: int = 0  # lower starts sooner, under `--scheduling-policy priority`
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()

    structured_outputs: StructuredOutputsParams | None = None  # a dictionary with its keys is converted
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None  # keep this many of the prompt's tokens; -1 for as many as fit
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off; None means left

    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # both values give the same text with a byte-level tokenizer, as in vLLM
    detokenize: bool = True  # if False, `CompletionOutput.text` is empty
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    def __post_init__(self) -> None:
        # vLLM's scripts write None for an empty collection.
        self.logit_bias = self.logit_bias or {}
        self.bad_words = self.bad_words or ()
        self.stop = self.stop or ()
        if self.stop_token_ids is None:
            self.stop_token_ids = ()
        self.min_tokens = self.min_tokens or 0
        # Scripts also pass NumPy's numbers and truth values, and True for one alternative.
        for name in _INTEGER_FIELDS:
            value = getattr(self, name)
            if isinstance(value, Integral):
                setattr(self, name, int(value))
        for name in _BOOLEAN_FIELDS:
            setattr(self, name, bool(getattr(self, name)))
        structured: object = self.structured_outputs
        if isinstance(structured, Mapping):
            self.structured_outputs = StructuredOutputsParams.from_dict(structured) if structured else None
        elif structured is not None and not isinstance(structured, StructuredOutputsParams):
            raise RequestError("must be a StructuredOutputsParams or a dictionary", "structured_outputs")
        self._validate()

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return [string for string in strings if string]

    def _validate(self) -> None:
        for name, (low, high) in _BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise RequestError(f"must be {allowed}, not {value}", name)
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("must be left or right", "truncation_side")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("each bias must be between -100 and 100", "logit_bias")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("must not be empty", "allowed_token_ids")
        if isinstance(self.bad_words, str):
            raise RequestError("must be a list of strings", "bad_words")
        if sum(map(len, self.bad_words)) > MAX_BAD_WORDS_LENGTH:
            raise RequestError(f"at most {MAX_BAD_WORDS_LENGTH} characters in all", "bad_words")
        stop_strings = self.stop_strings
        if len(stop_strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in stop_strings):
            raise RequestError(f"at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters", "stop")


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities at one position. They are the model's own, unless --logprobs-mode says otherwise."""

    value: float  # of the token at this position
    rank: int  # 1 for the likeliest token
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first
    # With --return-sampling-mask, the tokens that could have been sampled. It is None if no filter applies.
    sampling_mask: tuple[int, ...] | None = None
