"""Request fields that several endpoints share, and their parts of a reply."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema

from moonlet.common.errors import RequestError
from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.engine.attachments import io_options
from moonlet.entrypoints.api.record import in_hand
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import THINKING_SWITCHES
from moonlet.inputs.chat.events import Token, Usage
from moonlet.inputs.chat.messages import expect
from moonlet.inputs.chat.tokenizer import Tokenizer

_REFUSED = {
    "chat_template": "a template from the client is never run; the server takes one with --chat-template",
    "use_beam_search": "beam search is not supported",
    "prompt_embeds": "embeddings are not accepted as input",
    "kv_transfer_params": "cache transfer between servers is not supported",
}


def _fail_fast(schema: object) -> None:
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _fail_fast(inner)


class ModelRequest(BaseModel):
    model: str | None = None
    request_id: str | None = None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        """Only the first error is reported, and one for each item of a long list would take gigabytes."""
        _fail_fast(schema := handler(source))
        return schema

    def new_id(self, prefix: str) -> str:
        in_hand().id = id = prefix + (self.request_id or uuid.uuid4().hex)
        return id


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(ModelRequest):
    """Sampling fields have the names of `SamplingParams`. vLLM's extras work in every dialect."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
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
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str = ""
    priority: int = 0

    response_format: Json | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    chat_template: Any = None
    use_beam_search: Any = None
    prompt_embeds: Any = None
    kv_transfer_params: Any = None

    def sampling(self, **own: Any) -> SamplingParams:
        """`own` are the fields that this dialect spells in its own way."""
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise RequestError(reason, name)
        shared = SamplingParams.__dataclass_fields__.keys() & GenerationRequest.model_fields.keys()
        fields: Json = {name: getattr(self, name) for name in shared} | {"structured_outputs": self._structure()}
        return SamplingParams(**fields | {name: value for name, value in own.items() if value is not None})

    def _structure(self) -> Json | None:
        """The one format asked for. Its `field` says under which spelling, for errors."""
        older = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        given = [{kind: value, "field": f"guided_{kind}"} for kind, value in older.items() if value is not None]
        if self.structured_outputs:
            given.append(self.structured_outputs | {"field": "structured_outputs"})
        if wanted := output_format(self.response_format, "response_format"):
            given.append(wanted)
        if len(given) > 1:
            raise RequestError(f"cannot be combined with {given[0]['field']}", given[1]["field"])
        return given[0] if given else None


class TemplateFields(BaseModel):
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    media_io_kwargs: Json = {}
    reasoning_effort: str | None = None
    thinking: Json | bool | None = None
    enable_thinking: bool | None = None

    def template_fields(self, effort: str | None = None) -> Json:
        """Arguments for a `Conversation`. Every way to switch thinking becomes one template variable."""
        given = self.thinking if isinstance(self.thinking, dict) else {}
        if given.get("type") not in (None, "enabled", "disabled", "adaptive"):
            raise RequestError("must be enabled or disabled", "thinking.type")
        effort = effort or self.reasoning_effort
        switches = [
            *(self.chat_template_kwargs.get(name) for name in THINKING_SWITCHES),
            self.enable_thinking,
            (given.get("type") and given["type"] != "disabled") if given else self.thinking,
            effort and effort != "none",
        ]
        variables = ({"preserve_thinking": True} if given.get("keep") == "all" else {}) | self.chat_template_kwargs
        if switches := [switch for switch in switches if isinstance(switch, bool)]:
            variables["thinking"] = switches[0]
        return {
            "template_variables": variables,
            "media_options": io_options(self.media_io_kwargs) | self.mm_processor_kwargs,
        }


class OpenAiRequest(GenerationRequest):
    """What chat and plain completions share."""

    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_prompt_text: bool = False
    return_tokens_as_token_ids: bool = False
    user: Any = None

    def head(self, prefix: str, model: str) -> Json:
        return {"id": self.new_id(prefix), "created": int(time.time()), "model": model}

    def token_text(self, tokenizer: Tokenizer, token: int) -> str:
        return f"token_id:{token}" if self.return_tokens_as_token_ids else tokenizer.decode([token])


def output_format(format: object, field: str) -> Json | None:
    """OpenAI's response format, flat or nested, as `structured_outputs`."""
    if format is None:
        return None
    given = expect(format, dict, field)
    if given.get("type") == "json_schema":
        inner = expect(given.get("json_schema", given), dict, f"{field}.json_schema")
        return {"json": expect(inner.get("schema"), dict, f"{field}.json_schema.schema"), "field": field}
    if given.get("type") not in ("text", "json_object"):
        raise RequestError("must be text, json_object or json_schema", f"{field}.type")
    return {"json_object": True, "field": field} if given["type"] == "json_object" else None


def finite(logprob: float) -> float:
    return logprob if logprob > -9999 else -9999.0  # JSON has no infinity


def scored(token: Token, tokenizer: Tokenizer, text_of: Callable[[int], str]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        return {"token": text_of(id), "logprob": finite(logprob), "bytes": list(tokenizer.bytes_of(id))}

    assert token.logprobs
    return entry(token.id, token.logprobs.value) | {"top_logprobs": [entry(*pair) for pair in token.logprobs.top]}


def prompt_logprobs(tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
    def entry(token: int, logprob: float, rank: int) -> Json:
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": tokenizer.decode([token])}

    def position(token: int, score: Logprobs) -> Json:
        others = {str(other): entry(other, value, rank) for rank, (other, value) in enumerate(score.top, 1)}
        return {str(token): entry(token, score.value, score.rank)} | others

    return [None, *map(position, tokens[1:], scores)]


def usage_of(usages: Sequence[Usage], count: int) -> Json:
    """Of replies in order, `count` to each prompt. A prompt is counted once."""
    prompt, completion = sum(u.prompt_tokens for u in usages[::count]), sum(u.completion_tokens for u in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages[::count])},
        "completion_tokens_details": {"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
    }
