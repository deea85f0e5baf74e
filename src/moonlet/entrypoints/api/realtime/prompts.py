"""Builds the engine's request for a response. This tokenizes text and decodes media, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import replace

from moonlet.common.errors import PromptTooLarge
from moonlet.engine.request import Request
from moonlet.entrypoints.api.memory import scratch
from moonlet.entrypoints.api.realtime.items import ConversationItem, oldest_turns, to_messages
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.service import Service
from moonlet.inputs.chat.conversation import Message

_REPLY_TOKENS = 1024  # of the context are kept free for the reply, but at most a quarter of it


def request_that_fits(
    service: Service, session: Session, items: Sequence[ConversationItem]
) -> tuple[Request, list[ConversationItem]]:
    """Return the request for the next response, and the items that had to be left out of it.

    A prompt that loses its start misses the prefix cache, so several turns go at once and the next prompts lose none.
    """
    retention = session.retention
    max_prompt_tokens = _max_prompt_tokens(service, session)
    kept = list(items)
    while True:
        droppable = oldest_turns(kept, 1 - retention.retention_ratio) if retention else []
        with scratch() as keep:
            try:
                request = _request(service, session, kept)
            except PromptTooLarge:
                if not droppable:
                    raise
            else:
                if len(request.prompt.tokens) <= max_prompt_tokens or not droppable:
                    keep(sum(span.item.data.nbytes for span in request.prompt.spans if not span.row))
                    return request, _without(items, kept)
        kept = _without(kept, droppable)


def _max_prompt_tokens(service: Service, session: Session) -> int:
    context_length = service.engine.memory.context_length
    max_tokens = session.sampling_params().max_tokens or context_length
    limit = context_length - min(max_tokens, _REPLY_TOKENS, context_length // 4)
    token_limits = session.retention.token_limits if session.retention else None
    if token_limits and token_limits.post_instructions:
        instruction_tokens = len(_request(service, session, []).prompt.tokens)
        limit = min(limit, instruction_tokens + token_limits.post_instructions)
    return limit


def _request(service: Service, session: Session, items: Sequence[ConversationItem]) -> Request:
    conversation = session.conversation(service.engine)
    messages = [*conversation.messages, *to_messages(items)] or [Message("user")]
    conversation = replace(conversation, messages=messages)
    return service.request(conversation, session.sampling_params(), session.cache_salt or "")


def _without(items: Sequence[ConversationItem], others: Sequence[ConversationItem]) -> list[ConversationItem]:
    """Items are compared by identity, since two of a response's own input may have one id."""
    identities = set(map(id, others))
    return [item for item in items if id(item) not in identities]
