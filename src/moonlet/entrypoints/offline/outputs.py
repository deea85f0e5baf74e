"""Results in vLLM's shape, and the one place where the engine's events become them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Finish, Reply, Start, Text, Token, WeightVersionSpan, fold
from moonlet.inputs.chat.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


# The log-probabilities at one position, by token id. The token that stands there is first, and the likeliest follow.
PositionLogprobs = dict[int, Logprob]


@dataclass
class CompletionOutput:
    """One of the `n` completions of a prompt."""

    index: int
    text: str  # as the model wrote it, with the markers of reasoning and tool calls
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reply: Reply | None = field(default=None, repr=False)  # the parsed completion, once it has ended by itself
    weight_versions: Sequence[WeightVersionSpan] = ()  # once it has ended
    routed_experts: Any = field(default=None, repr=False)  # an array of [all tokens but the last, layers, top_k]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first is None, since nothing predicts that token
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0
    metrics: None = None


class OutputBuilder:
    """Adds up the events of one request's completions."""

    def __init__(self, request_id: str, prompt: str | None, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._params = params
        self._tokenizer = tokenizer
        self._output = RequestOutput(request_id, prompt, [], None, [self._empty(index) for index in range(params.n)])
        self._events: list[list[Event]] = [[] for _ in range(params.n)]
        self._changed: set[int] = set()  # the completions with news since the last delta

    @property
    def finished(self) -> bool:
        return all(completion.finished() for completion in self._output.outputs)

    def add(self, request: Request, index: int, events: Iterable[Event]) -> None:
        completion = self._output.outputs[index]
        self._changed.add(index)
        for event in events:
            self._events[index].append(event)
            match event:
                case Start() if not self._output.prompt_token_ids:
                    self._start(event)
                case Token():
                    self._add_token(completion, event)
                case Text() if self._params.detokenize:
                    completion.text += event.text
                case Finish():
                    self._finish(completion, request)
                    completion.weight_versions = event.weight_versions
                    completion.routed_experts = event.routed_experts

    def abort(self) -> None:
        for completion in self._output.outputs:
            if not completion.finished():
                completion.finish_reason = "abort"
                self._changed.add(completion.index)

    def cumulative(self) -> RequestOutput:
        """Returns all that has come so far. Later events do not change it."""
        completions = []
        for completion in self._output.outputs:
            logprobs = None if completion.logprobs is None else list(completion.logprobs)
            completions.append(replace(completion, token_ids=list(completion.token_ids), logprobs=logprobs))
        return replace(self._output, outputs=completions, finished=self.finished)

    def delta(self) -> RequestOutput:
        """Returns what has come since the last call."""
        output = self.cumulative()
        output.outputs = [completion for completion in output.outputs if completion.index in self._changed]
        self._changed.clear()
        self._output.prompt_logprobs = None
        for completion in self._output.outputs:
            completion.text = ""
            completion.token_ids.clear()
            if completion.logprobs:
                completion.logprobs.clear()
        return output

    def _empty(self, index: int) -> CompletionOutput:
        if self._params.logprobs is None:
            return CompletionOutput(index, "", [], cumulative_logprob=None, logprobs=None)
        return CompletionOutput(index, "", [], cumulative_logprob=0.0, logprobs=[])

    def _start(self, start: Start) -> None:
        self._output.prompt_token_ids = list(start.prompt_token_ids)
        self._output.num_cached_tokens = start.cached_tokens
        if self._params.prompt_logprobs is not None:
            scored = map(self._position, start.prompt_token_ids[1:], start.prompt_logprobs)
            self._output.prompt_logprobs = [None, *scored]

    def _add_token(self, completion: CompletionOutput, token: Token) -> None:
        completion.token_ids.append(token.id)
        if token.logprobs and completion.logprobs is not None:
            completion.logprobs.append(self._position(token.id, token.logprobs))
            completion.cumulative_logprob = (completion.cumulative_logprob or 0) + token.logprobs.value

    def _finish(self, completion: CompletionOutput, request: Request) -> None:
        reply = fold(self._events[completion.index])
        completion.reply = reply
        completion.finish_reason = "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason
        completion.stop_reason = reply.stop_reason
        if request.conversation and self._params.detokenize:
            completion.text = _as_written(reply, request, self._tokenizer)

    def _position(self, token: int, logprobs: Logprobs) -> PositionLogprobs:
        position = {token: Logprob(logprobs.value, logprobs.rank, self._tokenizer.decode([token]))}
        for rank, (other, value) in enumerate(logprobs.top, 1):
            position[other] = Logprob(value, rank, self._tokenizer.decode([other]))
        return position


def _as_written(reply: Reply, request: Request, tokenizer: Tokenizer) -> str:
    """vLLM parses nothing offline, so its scripts look for the markers of reasoning and tool calls themselves."""
    params = request.params
    tokens: Sequence[int] = reply.token_ids
    if tokens and tokens[-1] in request.stop_tokens and not params.include_stop_str_in_output:
        tokens = tokens[:-1]
    if params.skip_special_tokens:
        tokens = [token for token in tokens if token not in tokenizer.special]
    text = tokenizer.decode(tokens)
    stop = reply.stop_reason
    if not isinstance(stop, str):
        return text
    # The string that stopped the completion ends within its last token.
    earliest = max(0, len(tokenizer.decode(tokens[:-1])) - len(stop))
    start = text.find(stop, earliest)
    if start < 0:
        return text
    return text[: start + len(stop)] if params.include_stop_str_in_output else text[:start]
