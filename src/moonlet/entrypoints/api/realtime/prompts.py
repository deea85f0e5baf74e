"""From a line's items to the engine's requests. These tokenize and decode, so they run off the event loop."""

from collections.abc import Sequence
from dataclasses import replace

from moonlet.common.errors import PromptTooLarge
from moonlet.engine.engine import Engine
from moonlet.engine.request import Request
from moonlet.entrypoints.api.memory import scratch
from moonlet.entrypoints.api.realtime.items import Item, messages_of, oldest_turns
from moonlet.entrypoints.api.realtime.session import Setup
from moonlet.inputs.chat.conversation import Message

_REPLY_TOKENS = 1024  # of the context are kept free for a reply, but at most a quarter


def fitted(engine: Engine, setup: Setup, items: Sequence[Item]) -> tuple[Request, list[Item]]:
    """A request for the next reply, and the items that had to go.

    A prompt that loses its start is read again in full, so several turns go at once and the next ones need not.
    """
    context, retention, kept = engine.memory.context_length, setup.retention, list(items)
    room = context - min(setup.params.max_tokens or context, _REPLY_TOKENS, context // 4)
    if retention and retention.token_limits and (limit := retention.token_limits.post_instructions):
        room = min(room, limit + len(_request(engine, setup, []).prompt.tokens))
    while True:
        oldest = oldest_turns(kept, 1 - retention.retention_ratio) if retention else []
        with scratch() as keep:
            try:
                request = _request(engine, setup, kept)
            except PromptTooLarge:
                if not oldest:
                    raise
            else:
                if len(request.prompt.tokens) <= room or not oldest:
                    keep(sum(span.item.data.nbytes for span in request.prompt.spans if not span.row))
                    return request, _without(items, kept)
        kept = _without(kept, oldest)


def _request(engine: Engine, setup: Setup, items: Sequence[Item]) -> Request:
    messages = [*setup.conversation.messages, *messages_of(items)] or [Message("user")]
    return engine.request(replace(setup.conversation, messages=messages), setup.params, setup.cache_salt)


def _without(items: Sequence[Item], others: Sequence[Item]) -> list[Item]:
    gone = set(map(id, others))
    return [item for item in items if id(item) not in gone]
