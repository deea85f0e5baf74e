"""Runs a pooling request for the current tenant, and writes it into the metrics and the request's record."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from moonlet.common.pooling import PooledOutput, PoolingParams
from moonlet.engine.pooling.intake import PoolingInput
from moonlet.engine.pooling.jobs import PoolingJob
from moonlet.entrypoints.api.memory import current_account, take
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.inputs.chat.conversation import Conversation

_INPUT_BYTES = 2048  # for the objects around one input, on its way down and back
_VALUE_BYTES = 56  # for one value of a result: twice as float32, and twice as JSON text


async def pool(
    service: Service,
    inputs: Sequence[PoolingInput],
    params: PoolingParams,
    field: Callable[[int], str] = "input[{}]".format,
    like: Conversation | None = None,
) -> list[PooledOutput]:
    """`field` and `like` are those of `Engine.pool`."""
    job = await asyncio.to_thread(_prepare, service, inputs, params, field, like)
    record = current_record()
    record.prompt_tokens += sum(len(each.prompt.tokens) for each in job.request.prompts)
    submitted = time.monotonic()
    outcome = "abort"
    try:
        outputs = await job.wait()
        outcome = "stop"
        return outputs
    except Exception:
        outcome = "error"
        raise
    finally:
        record.finish_reasons.add(outcome)
        _observe(service, job, submitted, outcome)


def _prepare(
    service: Service,
    inputs: Sequence[PoolingInput],
    params: PoolingParams,
    field: Callable[[int], str],
    like: Conversation | None,
) -> PoolingJob:
    engine = service.engine
    engine.require(params.task or "embed")
    assert engine.pooling
    width = engine.pooling.spec.width
    take(len(inputs) * (_INPUT_BYTES + _VALUE_BYTES * width))  # This refuses at once a list that is far too long.
    tenant = current_tenant()
    params = replace(params, cache_salt=service.shared.reset_salt(tenant) + params.cache_salt)
    job = engine.pool(inputs, params, tenant, current_account(), field, like)
    prompts = job.request.prompts
    token_results = sum(len(each.prompt.tokens) for each in prompts if each.per_token)
    take(token_results * _VALUE_BYTES * width)
    length = service.options.max_log_len
    if prompts and service.options.enable_log_requests and length > 0:
        current_record().prompt = engine.tokenizer.decode(prompts[0].prompt.tokens[:length])[:length]
    return job


def _observe(service: Service, job: PoolingJob, submitted: float, outcome: str) -> None:
    """Each prompt counts as a request, as it does in vLLM."""
    record = current_record()
    for index, each in enumerate(job.request.prompts):
        series = service.metrics.series[job.engines.get(index, 0)]
        result = job.results.get(index)
        series.finished["stop" if result else outcome].inc()
        if result is None:
            continue
        tokens = len(each.prompt.tokens)
        record.cached_tokens += result.cached_tokens
        record.scheduled = min(record.scheduled or result.scheduled_at, result.scheduled_at)
        series.count(prompt_tokens=tokens, prompt_tokens_cached=result.cached_tokens)
        if service.engine.info.limits.prefix_caching:
            series.count(prefix_cache_queries=tokens, prefix_cache_hits=result.cached_tokens)
        series.observe(
            e2e_request_latency_seconds=result.ended_at - submitted,
            request_queue_time_seconds=result.scheduled_at - submitted,
            request_inference_time_seconds=result.ended_at - result.scheduled_at,
            request_prompt_tokens=tokens,
        )
