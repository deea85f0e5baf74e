"""The request fields that several routes share, and the sampling parameters that they stand for."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams, StructuredOutputsParams
from moonlet.config.engine import EngineConfig
from moonlet.engine.intake import truncated_prompt
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.output_formats import CONSTRAINTS, read_output_format
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.prompt import Prompt

_BEAM_SEARCH = "beam search is not supported"
_TRANSFER = "cache transfer between servers is not supported"
_CHAT_ONLY = "only chat completions and completions support this"


class ModelRequest(ApiObject):
    model: str | None = None
    request_id: str | None = None

    def new_id(self, prefix: str) -> str:
        """Make the reply's id, and note it for the request's log line."""
        id = prefix + (self.request_id or uuid.uuid4().hex)
        current_record().id = id
        return id


class GenerationRequest(ModelRequest):
    """The sampling fields, which have the names of `SamplingParams`. vLLM's extra ones work in every dialect."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []
    min_tokens: int = 0
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str = ""
    priority: int = 0

    response_format: Json | None = None
    structured_outputs: Json = {}
    # These are the spellings of `structured_outputs` that clients of older vLLM releases send.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: str | None = None

    user: Harmless = None
    session_id: Harmless = None
    stream_interval: Harmless = None
    guided_decoding_backend: Harmless = None
    return_mm_kwargs: Harmless = None

    use_beam_search: Annotated[Any, Unsupported(_BEAM_SEARCH)] = None
    length_penalty: Annotated[Any, Unsupported(_BEAM_SEARCH, 1)] = None
    prompt_embeds: Annotated[Any, Unsupported("embeddings are not accepted as input")] = None
    kv_transfer_params: Annotated[Any, Unsupported(_TRANSFER)] = None
    ec_transfer_params: Annotated[Any, Unsupported(_TRANSFER)] = None
    logits_processors: Annotated[Any, Unsupported("custom logits processors are not supported")] = None
    vllm_xargs: Annotated[Any, Unsupported("there are no extensions that could read these arguments")] = None
    watermarking: Annotated[Any, Unsupported("replies are not watermarked")] = None
    repetition_detection: Annotated[Any, Unsupported("a reply is not ended for repeating itself")] = None
    logprob_token_ids: Annotated[Any, Unsupported("only the likeliest tokens can be reported")] = None
    return_token_offsets: Annotated[Any, Unsupported("the offsets of tokens are not reported")] = None

    def sampling(self, **own: Any) -> SamplingParams:
        """`own` are the parameters that the dialect spells in its own way. Those that are None are not set."""
        shared = SamplingParams.__dataclass_fields__.keys() & GenerationRequest.model_fields.keys()
        params: Json = {name: getattr(self, name) for name in shared}
        params["structured_outputs"] = self.answer_format()
        params |= {name: value for name, value in own.items() if value is not None}
        return SamplingParams(**params)

    def output_formats(self) -> Json:
        """The fields that hold an output format in OpenAI's shape, by name. A dialect adds its own."""
        return {"response_format": self.response_format}

    def answer_format(self) -> StructuredOutputsParams | None:
        """The one constraint on the answer, however it is spelled, with the options in `structured_outputs`."""
        options = {key: value for key, value in self.structured_outputs.items() if value is not None}
        if self.guided_whitespace_pattern is not None:
            options["whitespace_pattern"] = self.guided_whitespace_pattern

        spellings: dict[str, Json] = {
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar},
            "structural_tag": {"structural_tag": self.structural_tag},
            "structured_outputs": options,
        }
        for field, format in self.output_formats().items():
            spellings[field] = read_output_format(format, field)
        given = [field for field, value in spellings.items() if _has_constraint(value)]

        if len(given) > 1:
            raise RequestError(f"cannot be combined with {given[0]}", given[1])
        if given:
            return StructuredOutputsParams.from_dict(options | spellings[given[0]], param=given[0])
        if any(options.values()):
            return StructuredOutputsParams.from_dict(options)  # it refuses options that have no constraint
        return None


def _has_constraint(structured_outputs: Json) -> bool:
    return any(structured_outputs.get(key) not in (None, False) for key in CONSTRAINTS)


class TextRequest(GenerationRequest):
    """What the four routes that generate text share. Each of them takes every spelling of the limit on tokens."""

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(None, ge=1)

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens or self.max_completion_tokens or self.max_tokens


class SingleReplyRequest(TextRequest):
    """Responses and Messages have one reply to a request, and no place in it for these fields of chat completions."""

    n: Annotated[Any, Unsupported(_CHAT_ONLY, 1)] = None
    best_of: Annotated[Any, Unsupported(_CHAT_ONLY, 1)] = None
    echo: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    logprobs: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    prompt_logprobs: Annotated[Any, Unsupported(_CHAT_ONLY, None)] = None
    return_token_ids: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    return_prompt_text: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    routed_experts_prompt_start: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    return_tokens_as_token_ids: Annotated[Any, Unsupported(_CHAT_ONLY)] = None
    functions: Annotated[Any, Unsupported("send these as tools")] = None
    modalities: Annotated[Any, Unsupported("only chat completions can answer with speech", [], ["text"])] = None
    audio: Annotated[Any, Unsupported("only chat completions can answer with speech")] = None

    def counted(self, prompt: Prompt, context_length: int) -> int:
        """How many of a prompt's tokens the model would read, after `truncate_prompt_tokens`."""
        params = SamplingParams(max_tokens=self.token_limit, truncate_prompt_tokens=self.truncate_prompt_tokens)
        return len(truncated_prompt(prompt, params, context_length).tokens)


class StreamOptions(ApiObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Harmless = None


class OpenAiRequest(TextRequest):
    """What chat completions and completions share."""

    n: int = Field(1, ge=1)
    best_of: int = Field(1, ge=1)
    echo: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_prompt_text: bool = False
    return_tokens_as_token_ids: bool = False
    routed_experts_prompt_start: int = Field(0, ge=0)
    _with_weight_versions: bool = PrivateAttr(False)

    @property
    def with_weight_versions(self) -> bool:
        return self._with_weight_versions

    def apply_server_defaults(self, options: ServerOptions, settings: EngineConfig) -> None:
        if self.routed_experts_prompt_start and not settings.sampling.enable_return_routed_experts:
            raise RequestError("needs --enable-return-routed-experts", "routed_experts_prompt_start")
        self._with_weight_versions = options.server_dev_mode  # Otherwise the weights never change.
        if options.enable_force_include_usage:
            self.stream_options.include_usage = True
        if "return_tokens_as_token_ids" not in self.model_fields_set:
            self.return_tokens_as_token_ids = options.return_tokens_as_token_ids

    def sampling(self, **own: Any) -> SamplingParams:
        if self.best_of > self.n:
            raise RequestError("must not exceed n; every reply that is made is returned", "best_of")
        return super().sampling(**own)

    def head(self, prefix: str, model: str) -> Json:
        """The fields that open the reply, and each chunk of a stream."""
        return {"id": self.new_id(prefix), "created": int(time.time()), "model": model}


def finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets -9999, as it does from OpenAI and vLLM."""
    return logprob if logprob > -9999 else -9999.0
