"""The fields that Ollama's requests share, and the sampling parameters that its `options` stand for."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams, StructuredOutputsParams
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.transport import Json, to_json
from moonlet.weights.other_apps.ollama import without_ollama_affixes

NDJSON = "application/x-ndjson"

# A duration is written as in Go: "90s", "1h30m", "-1m".
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNIT_SECONDS)})")
_MAX_DURATION_LENGTH = 64
_MAX_KEEP_ALIVE = 10 * 365 * 24 * 3600  # a longer time means the same as a negative one
_NO_SUCH_SAMPLER = "this sampler is not supported; use top_k, top_p or min_p"


def json_line(value: object) -> str:
    return to_json(value) + "\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class OllamaOptions(ApiObject):
    num_predict: int | None = None
    num_ctx: int | None = Field(None, ge=0)
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] | str = []

    # These say how Ollama is to load the model, or what it is to keep when it cuts a conversation.
    num_keep: Harmless = None
    num_batch: Harmless = None
    num_gpu: Harmless = None
    main_gpu: Harmless = None
    num_thread: Harmless = None
    numa: Harmless = None
    low_vram: Harmless = None
    f16_kv: Harmless = None
    use_mmap: Harmless = None
    use_mlock: Harmless = None
    draft_num_predict: Harmless = None

    # Ollama has dropped these and ignores them, while some of its clients still send them with every request.
    mirostat_tau: Harmless = None
    mirostat_eta: Harmless = None
    penalize_newline: Harmless = None
    logits_all: Harmless = None
    vocab_only: Harmless = None
    embedding_only: Harmless = None

    mirostat: Annotated[Any, Unsupported(_NO_SUCH_SAMPLER)] = None
    tfs_z: Annotated[Any, Unsupported(_NO_SUCH_SAMPLER, 0, 1)] = None
    typical_p: Annotated[Any, Unsupported(_NO_SUCH_SAMPLER, 0, 1)] = None

    def sampling(self, format: object, logprobs: int | None) -> SamplingParams:
        """A negative `num_predict` or `seed` means that there is none."""
        penalties = {
            "repetition_penalty": self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }
        is_penalized = self.repeat_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if self.repeat_last_n == 0:
            penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        elif self.repeat_last_n > 0 and is_penalized:
            raise RequestError("must be -1 or 0, since penalties have no window here", "options.repeat_last_n")
        constraint = _constraint(format)
        try:
            return SamplingParams(
                max_tokens=self.num_predict if self.num_predict and self.num_predict > 0 else None,
                seed=self.seed if self.seed is not None and self.seed >= 0 else None,
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                stop=self.stop,
                structured_outputs=constraint,
                logprobs=logprobs,
                **penalties,  # type: ignore[arg-type]
            )
        except RequestError as error:
            option = "repeat_penalty" if error.field == "repetition_penalty" else error.field
            raise error.with_field(f"options.{option}") from None


def _constraint(format: object) -> StructuredOutputsParams | None:
    if format in (None, ""):
        return None
    if format == "json":
        return StructuredOutputsParams(json_object=True, param="format")
    if isinstance(format, dict):
        return StructuredOutputsParams(json=format, param="format")
    raise RequestError('must be "json" or a JSON schema', "format")


class OllamaModelRequest(ModelRequest):
    name: str | None = None  # the older spelling of `model`
    runner: Harmless = None  # which of Ollama's own engines is to run the model

    @model_validator(mode="after")
    def _take_name(self) -> "OllamaModelRequest":
        self.model = self.model or self.name
        return self

    async def offered_name(self, models: ServedModels) -> str | None:
        """Return `model` in the spelling that the server knows, if there is one."""
        if not self.model:
            return None
        for spelling in self.model, without_ollama_affixes(self.model), f"{self.model}:latest":
            if await models.offers(spelling):
                return spelling
        return self.model


class OllamaRunRequest(OllamaModelRequest):
    """A request that runs the model."""

    options: Json = {}
    keep_alive: float | None = None  # in seconds. A negative time has no end

    @field_validator("keep_alive", mode="before")
    @classmethod
    def _read_duration(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        unsigned = given.strip().removeprefix("-").removeprefix("+")
        if re.fullmatch(r"\d+(\.\d*)?", unsigned):
            return given
        if not 0 < len(unsigned) <= _MAX_DURATION_LENGTH or _DURATION_PART.sub("", unsigned):
            raise PydanticCustomError("duration", 'must be a number of seconds, or a duration such as "5m" or "1h30m"')
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(unsigned))
        return -seconds if given.strip().startswith("-") else seconds

    @property
    def idle_seconds(self) -> float | None:
        """How long the model is to stay loaded after this request, or None for as long as there is room."""
        if self.keep_alive is None or not 0 <= self.keep_alive <= _MAX_KEEP_ALIVE:
            return None
        return self.keep_alive

    @property
    def is_empty(self) -> bool:
        """A request with no input only loads the model, or with a `keep_alive` of 0 unloads it."""
        return False
