"""The first stage of a decoder that pools. Its prompts are scheduled, chunked and cached like any others."""

from collections.abc import Iterator

from moonlet.common.sampling import SamplingParams
from moonlet.engine.messages import AddPoolingRequest, AddRequest, EngineCoreOutputs
from moonlet.engine.request import EngineCoreRequest
from moonlet.engine.stages.text import TextStage
from moonlet.scheduler.scheduler import Scheduler
from moonlet.worker.pooling_executor import PoolingExecutor
from moonlet.worker.rules import TokenRules


class PoolingStage(TextStage):
    expects_follow_ups = False

    def __init__(self, scheduler: Scheduler, executor: PoolingExecutor) -> None:
        super().__init__(scheduler, executor, None)
        self._pooled = executor.pooled

    def add_prompts(self, command: AddPoolingRequest) -> None:
        params = SamplingParams(max_tokens=0, temperature=0, priority=command.priority)
        rules = TokenRules(params)
        for id, each in zip(command.ids, command.prompts, strict=True):
            request = EngineCoreRequest(
                each.prompt, params, rules, frozenset(), frozenset(), command.cache_salt, tenant=command.tenant
            )
            self.add(AddRequest(range(id, id + 1), request, [None]))

    def step(self) -> Iterator[EngineCoreOutputs]:
        for outputs in super().step():
            outputs.pooled = {id: self._pooled[id] for id in outputs.tokens}
            outputs.tokens = {}
            yield outputs
        self._pooled.clear()
