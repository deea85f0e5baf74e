"""Follows the replies of one request, and writes what it sees into the metrics and the request's record."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from moonlet.engine.mailbox import Step
from moonlet.engine.replies import Replies
from moonlet.entrypoints.api.metrics import EngineSeries, Metrics
from moonlet.entrypoints.api.record import RequestRecord
from moonlet.entrypoints.api.token_metrics import TokenSeries
from moonlet.inputs.chat.events import Finish, Start, Token

_RECORDED_PARAMETERS = ("n", "max_tokens", "temperature", "top_p", "top_k", "seed", "priority")


@dataclass(slots=True)
class _ReplyTimes:
    tokens: TokenSeries  # of the engine that writes the reply
    scheduled: float
    first_token: float
    last_token: float | None = None


class RequestTracker:
    """It is made when the replies are submitted, and measures their latencies from that moment."""

    def __init__(self, metrics: Metrics, replies: Replies, record: RequestRecord) -> None:
        self._metrics = metrics
        self._replies = replies
        self._record = record
        self._submitted = time.monotonic()
        self._times: dict[int, _ReplyTimes] = {}
        self._unfinished = set(range(len(replies)))
        self._longest_reply = 0
        for request in replies.requests:
            record.parameters = {name: getattr(request.params, name) for name in _RECORDED_PARAMETERS}
            record.parameters["n"] = request.n
            # The prompt is counted now, so that the log has its size also if the client leaves during the prefill.
            record.prompt_tokens += request.n * len(request.prompt.tokens)

    def track(self, steps: Sequence[Step]) -> None:
        now = time.monotonic()
        for index, events in steps:
            for event in events:
                if type(event) is Token:
                    times = self._times[index]
                    times.tokens.add(None if times.last_token is None else now - times.last_token)
                    times.last_token = now
                    self._record.completion_tokens += 1
                elif type(event) is Start:
                    self._on_start(self._series(index), index, event, now)
                elif type(event) is Finish:
                    self._on_finish(self._series(index), index, event, now)

    def end(self, outcome: str) -> None:
        """`outcome` is the finish reason of the replies that have not finished."""
        first_reply = 0
        for request in self._replies.requests:
            max_tokens = request.params.max_tokens or 0
            self._series(first_reply).observe(request_params_n=request.n, request_params_max_tokens=max_tokens)
            first_reply += request.n
        for index in self._unfinished:
            self._series(index).finished[outcome].inc()
            self._record.finish_reasons.add(outcome)
        if self._replies and not self._unfinished:
            self._series(0).observe(request_max_num_generation_tokens=self._longest_reply)

    def _series(self, index: int) -> EngineSeries:
        return self._metrics.series[self._replies.engine_of(index)]

    def _on_start(self, series: EngineSeries, index: int, start: Start, now: float) -> None:
        scheduled = self._replies.scheduled_at(index) or now  # A pause may end a reply that was never scheduled.
        self._times[index] = _ReplyTimes(series.tokens, scheduled, first_token=now)
        record = self._record
        record.scheduled = record.scheduled or scheduled
        record.first_token = record.first_token or now
        record.cached_tokens += start.cached_tokens
        series.observe(
            time_to_first_token_seconds=now - self._submitted,
            request_queue_time_seconds=scheduled - self._submitted,
            request_prefill_time_seconds=now - scheduled,
        )
        self._count_cache_hits(series, index, start)

    def _count_cache_hits(self, series: EngineSeries, index: int, start: Start) -> None:
        prompt_tokens = len(start.prompt_token_ids)
        hits_by_tier = self._replies.fetched(index)
        external_hits = sum(hits_by_tier.values())
        device_hits = start.cached_tokens - external_hits
        series.count(
            prompt_tokens=prompt_tokens,
            prompt_tokens_cached=start.cached_tokens,
            prefix_cache_queries=prompt_tokens,
            prefix_cache_hits=device_hits,
        )
        if self._metrics.offloads:
            series.count(
                external_prefix_cache_queries=prompt_tokens - device_hits, external_prefix_cache_hits=external_hits
            )
        for source, hits in {"device": device_hits, **hits_by_tier}.items():
            series.cached[source].inc(hits)

    def _on_finish(self, series: EngineSeries, index: int, finish: Finish, now: float) -> None:
        self._unfinished.remove(index)
        times = self._times.pop(index)
        tokens = finish.usage.completion_tokens
        self._longest_reply = max(self._longest_reply, tokens)
        self._record.finish_reasons.add(finish.reason)
        series.finished["stop" if finish.reason == "tool_calls" else finish.reason].inc()
        series.observe(
            e2e_request_latency_seconds=now - self._submitted,
            request_inference_time_seconds=now - times.scheduled,
            request_decode_time_seconds=now - times.first_token,
            request_time_per_output_token_seconds=((times.last_token or now) - times.first_token) / max(1, tokens - 1),
            request_prompt_tokens=finish.usage.prompt_tokens,
            request_generation_tokens=tokens,
        )
