"""Drives a scheduler with integers alone."""

from moonlet.cache.hashing import TokenPageKeys, cache_namespace
from moonlet.scheduler.output import ModelOutput
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import Sequence

PAGE_SIZE = 4


def scheduler_of(transfers=None, **limits):
    defaults = {"pages": 60, "page_size": PAGE_SIZE, "sequences": 8, "tokens": 100, "encoder_cost": 10}
    return Scheduler(Limits(**defaults | limits), transfers)


def sequence_of(id, tokens, media=(), tenant="", salt="", **fields):
    tokens = list(tokens)
    keys = TokenPageKeys(tokens, PAGE_SIZE, cache_namespace(tenant, salt), media)
    return Sequence(id, len(tokens), keys, tokens, media, tenant, **fields)


def run_step(scheduler):
    """The model always writes 9. Returns each chunk's sequence, start and stop."""
    scheduled = scheduler.schedule()
    tokens = {chunk.sequence_id: [9] for chunk in scheduled.chunks if chunk.num_logits}
    scheduler.update(scheduled, ModelOutput(tokens))
    if scheduler.cache.connector:
        scheduler.cache.connector.transfer()
    return [(chunk.sequence_id, chunk.start, chunk.stop) for chunk in scheduled.chunks]
