"""Estimates of the memory that replies take on their way to the client, for the memory budget."""

from collections.abc import Iterable

from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Audio, Event, Finish, Token

_PROMPT_TOKEN_BYTES = 16
_EVENT_BYTES = 128
_LOGPROB_BYTES = 1024  # one log-probability exists as a pair, as a dialect's objects, and as text
_AUDIO_COPIES = 6  # sound is joined, encoded, put in base64 and put in JSON


def prompt_bytes(request: Request) -> int:
    """Each reply has the prompt's tokens, and may repeat them with their log-probabilities."""
    token_bytes = _PROMPT_TOKEN_BYTES
    alternatives = request.params.prompt_logprobs
    if alternatives is not None:
        token_bytes += _LOGPROB_BYTES * (1 + alternatives)
    return request.n * len(request.prompt.tokens) * token_bytes


def event_bytes(events: Iterable[Event]) -> int:
    size = 0
    for event in events:
        size += _EVENT_BYTES
        if isinstance(event, Token) and event.logprobs:
            size += _LOGPROB_BYTES * (1 + len(event.logprobs.top))
            size += _PROMPT_TOKEN_BYTES * len(event.logprobs.sampling_mask or ())
        elif isinstance(event, Finish) and event.routed_experts is not None:
            size += _AUDIO_COPIES * event.routed_experts.nbytes  # It takes the same way.
        elif isinstance(event, Audio):
            size += _AUDIO_COPIES * len(event.pcm)
    return size
