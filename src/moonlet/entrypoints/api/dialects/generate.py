"""vLLM's /inference/v1/generate, which takes token ids and gives token ids. Trainers use it to skip the tokenizer."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, StrictInt
from starlette.responses import Response

from moonlet.common.sampling import Logprobs
from moonlet.entrypoints.api.dialects.base import Harmless, Unsupported
from moonlet.entrypoints.api.dialects.choices import ChoicesTranslator
from moonlet.entrypoints.api.dialects.fields import ModelRequest, OpenAiRequest, StreamOptions, finite
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Event, Token
from moonlet.inputs.prompt import Prompt

_NO_MEDIA = "this route takes no media; send them to /v1/chat/completions with return_token_ids"
_NO_TRANSFER = "cache transfer between servers is not supported"


class GenerateSamplingParams(OpenAiRequest):
    logprobs: int | None = None

    output_kind: Harmless = None
    detokenize: Harmless = None
    flat_logprobs: Harmless = None
    skip_clone: Harmless = None
    skip_reading_prefix_cache: Harmless = None
    extra_args: Annotated[Any, Unsupported("there are no extensions that could read these arguments")] = None


class GenerateRequest(ModelRequest):
    token_ids: list[StrictInt] = Field(min_length=1)
    sampling_params: GenerateSamplingParams
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False  # the prompt's
    cache_salt: str = ""
    priority: int = 0

    token_offsets: Harmless = None
    reasoning_parser_kwargs: Harmless = None
    reasoning_ended: Annotated[Any, Unsupported("a grammar holds from the first token on", True)] = None
    output_mode: Annotated[Any, Unsupported("only tokens are returned; /v1/completions gives text", "tokens")] = None
    features: Annotated[Any, Unsupported(_NO_MEDIA)] = None
    content_parts: Annotated[Any, Unsupported(_NO_MEDIA)] = None
    kv_transfer_params: Annotated[Any, Unsupported(_NO_TRANSFER)] = None
    ec_transfer_params: Annotated[Any, Unsupported(_NO_TRANSFER)] = None


async def create(service: Service, request: GenerateRequest) -> Response:
    asked = request.sampling_params
    asked.stream_options = request.stream_options
    asked.return_token_ids = request.return_token_ids
    asked.apply_server_defaults(service.options, service.engine.settings)
    with_masks = service.engine.settings.sampling.return_sampling_mask
    logprobs = asked.logprobs
    if with_masks and logprobs is None:
        logprobs = 0  # A mask travels with the log-probabilities.
    params = asked.sampling(
        max_tokens=asked.token_limit,
        logprobs=logprobs,
        prompt_logprobs=asked.prompt_logprobs,
        priority=request.priority or None,
    )
    salt = request.cache_salt or asked.cache_salt
    translator = GenerateTranslator(service, request, with_masks)
    return await service.respond(
        lambda: [service.request(Prompt(request.token_ids), params, salt)], translator, request.stream, asked.n
    )


class GenerateTranslator(ChoicesTranslator):
    whole_object = "generate"
    chunk_object = "generate.chunk"

    def __init__(self, service: Service, request: GenerateRequest, with_masks: bool) -> None:
        self._params = request.sampling_params
        self._with_masks = with_masks
        self._params.request_id = request.request_id
        head = self._params.head("", service.names[0])
        head["request_id"] = head.pop("id")
        super().__init__(self._params, service.engine.tokenizer, head)

    @property
    def writes_bare_text(self) -> bool:
        return False

    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        choices = [self._choice(index, events) for index, events in enumerate(replies)]
        return {"choices": choices} | self.prompt_fields(replies[0])

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        yield {"choices": [self._choice(index, events)]} | self.prompt_fields(events)

    def empty_chunks(self, index: int) -> Iterator[Json]:
        return self.chunks(index, ())

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        tokens = [each for each in events if isinstance(each, Token)]
        scored = [(token.id, token.logprobs) for token in tokens if token.logprobs]
        choice = self.choice(index, events) | {"token_ids": [token.id for token in tokens]}
        if self._params.logprobs is not None:
            choice["logprobs"] = {"content": [_position(token, logprobs) for token, logprobs in scored]}
        if self._with_masks:
            masks = [logprobs.sampling_mask for _, logprobs in scored]
            choice["sampling_mask"] = None if None in masks else masks
        return choice


def _position(token: int, logprobs: Logprobs) -> Json:
    """The sampled token also comes first among the alternatives."""
    sampled = _candidate(token, logprobs.value, logprobs.rank)
    others = [_candidate(other, value, rank) for rank, (other, value) in enumerate(logprobs.top, 1) if other != token]
    return sampled | {"top_logprobs": [sampled, *others]}


def _candidate(token: int, logprob: float, rank: int) -> Json:
    """Clients of vLLM before 0.32 read `token`."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": finite(logprob), "rank": rank}
