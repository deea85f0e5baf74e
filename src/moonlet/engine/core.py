"""The step: plan, run, and account for what came back. It knows nothing of threads or text."""

import logging
from dataclasses import dataclass
from typing import Literal

from moonlet.engine.loading import Loaded
from moonlet.errors import EngineError
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.runner.encodings import EncoderCache
from moonlet.runner.forward import Forward
from moonlet.runner.runner import Request, Result, Runner, Sample
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import MediaSpan, Sequence
from moonlet.settings import Settings

log = logging.getLogger(__name__)

_ENCODER_CACHE_BYTES = 256 * 2**20
_ENCODER_COST_PER_TOKEN = 4  # a step's encoder budget, as a multiple of its token budget


@dataclass(frozen=True)
class Step:
    """A request's next token."""

    sample: Sample
    end: Literal["stop", "length"] | None
    cached_tokens: int


Output = Step | EngineError


class Core:
    def __init__(self, settings: Settings, loaded: Loaded) -> None:
        self.loaded = loaded
        memory, budget = loaded.memory, settings.max_num_batched_tokens
        sequences = min(settings.max_num_seqs, budget)  # each running sequence needs a token of every step
        self.scheduler = Scheduler(
            Limits(
                pages=memory.pages,
                page_size=PAGE_SIZE,
                sequences=sequences,
                tokens=budget,
                encoder_cost=_ENCODER_COST_PER_TOKEN * budget,
                prefix_caching=settings.enable_prefix_caching,
            )
        )
        network = loaded.network
        forward = Forward(network.decoder, memory.pages, sequences, memory.context_length, not settings.enforce_eager)
        self.runner = Runner(forward, EncoderCache(network.encode, _ENCODER_CACHE_BYTES))
        self._requests: dict[int, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, id: int, request: Request) -> None:
        prompt = request.prompt
        media = [MediaSpan(s.start, s.stop, s.item.digest, 0 if s.row else s.item.cost) for s in prompt.spans]
        # Scoring a prompt needs the logits of all its tokens, and the cache holds none.
        reusable = None if request.params.prompt_logprobs is None else 0
        self.scheduler.add(Sequence(id, list(prompt.tokens), media, request.cache_salt, reusable))
        self.runner.add(id, request)
        self._requests[id] = request

    def remove(self, id: int) -> None:
        if self._requests.pop(id, None):
            self.scheduler.remove(id)
            self.runner.remove(id)

    def step(self) -> list[tuple[int, Output]]:
        """A request that ends or fails here is removed."""
        plan = self.scheduler.plan()
        try:
            results = self.runner.step(plan)
        except Exception as error:  # not one request's fault, but the next step may well work
            results = dict.fromkeys((chunk.request for chunk in plan), error)

        outputs: list[tuple[int, Output]] = []
        for chunk in plan:
            result = results[chunk.request]
            if not isinstance(result, Exception):
                self.scheduler.complete(chunk, result.token if result else None)
            if output := self._output(chunk.request, result):
                outputs.append((chunk.request, output))
                if isinstance(output, EngineError) or output.end:
                    self.remove(chunk.request)
        return outputs

    def _output(self, id: int, result: Result) -> Output | None:
        if result is None or isinstance(result, EngineError):
            return result
        if isinstance(result, Exception):
            log.error("A request failed inside a step.", exc_info=result)
            return EngineError(f"The engine failed on this request ({type(result).__name__}); the log has the cause.")

        request, sequence = self._requests[id], self.scheduler.sequences[id]
        end: Literal["stop", "length"] | None = None
        if result.token in request.stop_tokens:
            end = "stop"
        elif len(sequence.tokens) - len(request.prompt.tokens) >= request.max_tokens:
            end = "length"
        return Step(result, end, sequence.cached or 0)
