"""OpenAI's plain completions, which evaluation tools use to score text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pydantic import StrictInt
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.common.sampling import Logprobs
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.choices import Choices
from moonlet.entrypoints.api.dialects.fields import OpenAiRequest, finite
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Event, Start, Text, Token
from moonlet.inputs.prompt import Prompt


class CompletionRequest(OpenAiRequest):
    prompt: str | list[StrictInt] | list[str | list[StrictInt]]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: str = ""

    @property
    def prompts(self) -> Sequence[str | Sequence[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        listed = [each for each in self.prompt if not isinstance(each, int)]
        return listed or [[each for each in self.prompt if isinstance(each, int)]]


async def create(service: Service, request: CompletionRequest) -> Response:
    if request.suffix:
        raise RequestError("filling in before a suffix is not supported", "suffix")
    if len(request.prompts) > 1 and len(request.prompts) * request.n > (most := service.options.max_open_requests):
        raise RequestError(f"a request may ask for {most} completions (--max-open-requests)", "prompt")
    scored = request.logprobs if request.echo and request.logprobs is not None else request.prompt_logprobs
    params = request.sampling(max_tokens=request.max_tokens, logprobs=request.logprobs, prompt_logprobs=scored)
    prompter = service.engine.prompter

    def requests() -> list[Request]:
        prompts = (
            prompter.encode_plain(p, request.add_special_tokens) if isinstance(p, str) else p for p in request.prompts
        )
        return [service.request(Prompt(tokens), params, request.cache_salt) for tokens in prompts]

    return await service.respond(requests, _Completion(service, request), request.stream, request.n)


class _Completion(Choices):
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(request, service.engine.tokenizer, request.head("cmpl-", service.names[0]))
        self.request = request
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        return {"choices": [self._choice(index, events) for index, events in enumerate(replies)]}

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        yield {"choices": [self._choice(index, events)]}

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        text = "".join(each.text for each in events if isinstance(each, Text))
        scored = [(each.id, each.logprobs) for each in events if isinstance(each, Token)]
        if self.request.echo and isinstance(start := events[0], Start):
            text = self.tokenizer.decode(start.prompt_token_ids) + text
            scored[:0] = zip(start.prompt_token_ids, [None, *start.prompt_logprobs], strict=False)
        logprobs = None if self.request.logprobs is None else self._logprobs(index, scored)
        return self.choice(index, events) | {"text": text, "logprobs": logprobs} | self.about_prompt(events)

    def _logprobs(self, index: int, scored: Sequence[tuple[int, Logprobs | None]]) -> Json:
        def text(token: int) -> str:
            return self.request.token_text(self.tokenizer, token)

        def top(token: int, score: Logprobs) -> dict[str, float]:
            # Parts of characters all read alike. The likeliest keeps the name, since scorers look for the maximum.
            return {text(id): finite(value) for id, value in reversed([*score.top, (token, score.value)])}

        offsets = []
        for token, _ in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self.tokenizer.decode([token]))
        return {
            "tokens": [text(token) for token, _ in scored],
            "token_logprobs": [score and finite(score.value) for _, score in scored],
            "top_logprobs": [score and top(token, score) for token, score in scored],
            "text_offset": offsets,
        }
