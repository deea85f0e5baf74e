"""Results in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Reply, fold
from moonlet.inputs.chat.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


Position = dict[int, Logprob]  # by token id: the token that stands there, and then the likeliest


@dataclass
class CompletionOutput:
    """One of the `n` replies to a prompt."""

    index: int
    text: str  # as the model wrote it, with any reasoning and tool calls
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Position] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reply: Reply | None = field(default=None, repr=False)  # from `LLM`: answer, reasoning, calls and speech apart

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Position | None] | None  # nothing predicts the first token
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0
    metrics: None = None


def finished_output(
    id: str, prompt: str | None, request: Request, replies: Sequence[Sequence[Event]], tokenizer: Tokenizer
) -> RequestOutput:
    params, folded = request.params, [*map(fold, replies)]
    first, outputs = folded[0], []
    for index, reply in enumerate(folded):
        text = _as_written(reply, request, tokenizer) if request.conversation else reply.text
        scored = params.logprobs is not None
        output = CompletionOutput(
            index,
            text if params.detokenize else "",
            reply.token_ids,
            sum(score.value for score in reply.logprobs) if scored else None,
            positions(reply.token_ids, reply.logprobs, tokenizer) if scored else None,
            "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason,
            reply.stop_reason,
            reply,
        )
        outputs.append(output)
    scores = prompt_positions(first.prompt_token_ids, first.prompt_logprobs, params, tokenizer)
    return RequestOutput(id, prompt, first.prompt_token_ids, scores, outputs, True, first.usage.cached_tokens)


def positions(tokens: Sequence[int], scores: Sequence[Logprobs], tokenizer: Tokenizer) -> list[Position]:
    def position(token: int, score: Logprobs) -> Position:
        ranked = [(token, score.value, score.rank), *((*pair, rank) for rank, pair in enumerate(score.top, 1))]
        return {id: Logprob(value, rank, tokenizer.decode([id])) for id, value, rank in ranked}

    return [*map(position, tokens, scores)]


def prompt_positions(
    tokens: Sequence[int], scores: Sequence[Logprobs], params: SamplingParams, tokenizer: Tokenizer
) -> list[Position | None] | None:
    return None if params.prompt_logprobs is None else [None, *positions(tokens[1:], scores, tokenizer)]


def _as_written(reply: Reply, request: Request, tokenizer: Tokenizer) -> str:
    """vLLM parses nothing offline, so its scripts look for the markers of reasoning and calls themselves."""
    params, tokens, stop = request.params, reply.token_ids, reply.stop_reason
    if tokens and tokens[-1] in request.stop_tokens and not params.include_stop_str_in_output:
        tokens = tokens[:-1]
    shown = [token for token in tokens if not (params.skip_special_tokens and token in tokenizer.special)]
    text = tokenizer.decode(shown)
    # The string that stopped it ends within the last token.
    if isinstance(stop, str) and (at := text.find(stop, max(0, len(tokenizer.decode(shown[:-1])) - len(stop)))) >= 0:
        return text[: at + len(stop) * params.include_stop_str_in_output]
    return text
