"""OpenAI's completions, which continue a text. Evaluation tools use them to score one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import StrictInt
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.common.sampling import Logprobs
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.base import Unsupported
from moonlet.entrypoints.api.dialects.choices import ChoicesTranslator
from moonlet.entrypoints.api.dialects.fields import OpenAiRequest, finite
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Event, Start, Text, Token
from moonlet.inputs.prompt import Prompt

_DEFAULT_MAX_TOKENS = 16
_NO_TEMPLATE = "completions use no chat template; send this to /v1/chat/completions"


class CompletionRequest(OpenAiRequest):
    prompt: str | list[StrictInt] | list[str | list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str | None = None

    top_logprobs: Annotated[Any, Unsupported("on this route, logprobs is the number of alternatives")] = None
    messages: Annotated[Any, Unsupported(_NO_TEMPLATE)] = None
    tools: Annotated[Any, Unsupported(_NO_TEMPLATE)] = None
    documents: Annotated[Any, Unsupported(_NO_TEMPLATE)] = None
    chat_template: Annotated[Any, Unsupported(_NO_TEMPLATE)] = None

    @property
    def prompts(self) -> Sequence[str | Sequence[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [each for each in self.prompt if not isinstance(each, int)]
        token_ids = [each for each in self.prompt if isinstance(each, int)]
        return several or [token_ids]


async def create(service: Service, request: CompletionRequest) -> Response:
    request.apply_server_defaults(service.options, service.engine.settings)
    if request.thinking_token_budget not in (None, -1):
        raise RequestError("completions do not tell reasoning from the answer", "thinking_token_budget")
    if request.suffix and request.echo:
        raise RequestError("a reply cannot follow the prompt when it is to stand before a suffix", "echo")
    prompts = request.prompts
    limit = service.options.max_open_requests
    if len(prompts) > 1 and len(prompts) * request.n > limit:
        raise RequestError(f"a request may ask for {limit} completions (--max-open-requests)", "prompt")

    scores_prompt = request.echo and request.logprobs is not None
    params = request.sampling(
        max_tokens=_DEFAULT_MAX_TOKENS if request.token_limit is None else request.token_limit,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if scores_prompt else request.prompt_logprobs,
    )

    def prepare(prompt: str | Sequence[int]) -> Request:
        if request.suffix:
            if not isinstance(prompt, str):
                raise RequestError("with a suffix, the prompt must be text", "prompt")
            return service.gap_request(prompt, request.suffix, params, request.add_special_tokens, request.cache_salt)
        if isinstance(prompt, str):
            prompt = service.encode_plain(prompt, request.add_special_tokens)
        return service.request(Prompt(prompt), params, request.cache_salt)

    translator = CompletionTranslator(service, request, len(prompts))
    return await service.respond(lambda: [prepare(each) for each in prompts], translator, request.stream, request.n)


class CompletionTranslator(ChoicesTranslator):
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest, num_prompts: int) -> None:
        super().__init__(request, service.engine.tokenizer, request.head("cmpl-", service.names[0]), num_prompts)
        self.request = request
        self._text_offsets: defaultdict[int, int] = defaultdict(int)  # characters so far, by reply

    @property
    def writes_bare_text(self) -> bool:
        return self.request.logprobs is None

    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        return {"choices": [self._choice(index, events) for index, events in enumerate(replies)]}

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        yield {"choices": [self._choice(index, events)]}

    def empty_chunks(self, index: int) -> Iterator[Json]:
        return self.chunks(index, ())

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        text = "".join(each.text for each in events if isinstance(each, Text))
        scored = [(each.id, each.logprobs) for each in events if isinstance(each, Token)]
        if self.request.echo and events and isinstance(start := events[0], Start):
            text = self.tokenizer.decode(start.prompt_token_ids) + text
            scored = [*zip(start.prompt_token_ids, [None, *start.prompt_logprobs], strict=False), *scored]

        choice = self.choice(index, events)
        choice["text"] = text
        if self.request.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, scored)
        return choice | self.prompt_fields(events)

    def _logprobs(self, index: int, scored: Sequence[tuple[int, Logprobs | None]]) -> Json:
        """A prompt's first token has no log-probability."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in scored:
            columns["tokens"].append(self.logprobs.token_text(token))
            columns["token_logprobs"].append(finite(logprobs.value) if logprobs else None)
            columns["top_logprobs"].append(self.logprobs.by_text(token, logprobs) if logprobs else None)
            columns["text_offset"].append(self._text_offsets[index])
            self._text_offsets[index] += len(self.tokenizer.decode([token]))
        return columns
