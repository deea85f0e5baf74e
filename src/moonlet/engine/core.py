"""The engine's core: its stages, and one step of all of them. It knows nothing of threads, text or families."""

from collections.abc import Iterator

from moonlet.config.engine import EngineConfig
from moonlet.engine.core_operator import CoreOperator
from moonlet.engine.messages import (
    Abort,
    AddPoolingRequest,
    AddRequest,
    AddSpeechText,
    Call,
    Command,
    CoreInfo,
    EngineCoreOutputs,
    ResetPrefixCache,
    SetAllowedTokens,
    Stats,
)
from moonlet.engine.stages.pooling import PoolingStage
from moonlet.engine.stages.speech import SpeechStage
from moonlet.engine.stages.stage import Stage
from moonlet.engine.stages.text import TextStage
from moonlet.engine.transfers import store_remaining_pages, transfer_pages
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.load import Loaded
from moonlet.scheduler.ngram import NgramProposer
from moonlet.scheduler.proposer import BestProposer, DraftModelProposer, Proposer
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.speculation import DraftPlanner, DraftStats
from moonlet.speech.talker import Talker
from moonlet.worker.executor import Executor
from moonlet.worker.pooling_executor import PoolingExecutor
from moonlet.worker.ranks import GroupStateCopies, GroupTransfers

_ENCODER_COST_PER_TOKEN = 4  # Each rank's encoder budget for a step is this many times the token budget.


class EngineCore:
    def __init__(self, settings: EngineConfig, loaded: Loaded) -> None:
        self.loaded = loaded
        self._workers = loaded.workers
        self._offload = offload = loaded.workers.worker.offload
        limits = Limits(
            pages=loaded.capacity.pages,
            page_size=PAGE_SIZE,
            sequences=loaded.capacity.sequences,
            tokens=loaded.step_tokens,
            encoder_cost=_ENCODER_COST_PER_TOKEN * loaded.step_tokens * settings.parallel.tensor_parallel_size,
            prefix_caching=settings.cache.enable_prefix_caching,
            pp_size=settings.parallel.pipeline_parallel_size,
            layout=loaded.capacity.layout,
        )
        transfers = GroupTransfers(loaded.workers, offload.batch_size) if offload else None
        scheduler = Scheduler(limits, transfers, _draft_planner(loaded), GroupStateCopies(loaded.workers))
        self._caches = [scheduler.cache]

        self.speech = None
        if speech := loaded.network.speech:
            talker = Talker(speech, limits, loaded.capacity.length, not settings.device.enforce_eager, offload)
            self.speech = SpeechStage(speech, talker)
            self._caches.append(talker.scheduler.cache)
        self.text: TextStage
        if loaded.network.pooling_head is None:
            self.text = TextStage(scheduler, Executor(loaded.workers, settings.sampling), self.speech)
        else:
            self.text = PoolingStage(scheduler, PoolingExecutor(loaded.workers, loaded.network.pooling_head))
        self._operator = CoreOperator(self.text, loaded.workers, settings.lora.slots)
        self._admission = self._operator.admission
        self._stages: list[Stage] = [self.text, self.speech] if self.speech else [self.text]
        self._connectors = [cache.connector for cache in self._caches if cache.connector]

    @property
    def info(self) -> CoreInfo:
        decoder = self.loaded.network.decoder
        speech = self.loaded.network.speech
        platform = decoder.ops.platform
        return CoreInfo(
            memory=self.loaded.memory,
            limits=self.text.scheduler.limits,
            vocabulary=decoder.config.vocabulary,
            voices=list(speech.voices) if speech else [],
            sample_rate=speech.sample_rate if speech else 0,
            device=platform.device_name if platform.is_cuda else f"CPU, {self.loaded.threads} threads",
            kernels=decoder.ops.name,
            kernel_report=decoder.ops.report(),
            on_gpu=platform.gpu_kernels,
            offloads=self._offload is not None,
        )

    @property
    def awaits_grammar(self) -> bool:
        return bool(self.text.awaiting_grammar)

    @property
    def stats(self) -> Stats:
        scheduler = self.text.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.num_waiting + len(self._admission.held_ids),
            cache_usage=scheduler.cache.usage,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            drafts=scheduler.draft_planner.stats if scheduler.draft_planner else DraftStats(),
            experts=self.loaded.tiers.traffic,
            offloaded=self._offload.traffic if self._offload else {},
        )

    def handle(self, command: Command) -> None:
        match command:
            case SetAllowedTokens():
                self.text.set_allowed_tokens(command)
            case AddRequest(ids, request) if request.script and self.speech:
                self.speech.recite(ids, request)
            case AddRequest():
                if not self._admission.holds(command):
                    self.text.add(command)
            case Call():
                self._operator.handle(command)
            case AddPoolingRequest() if isinstance(self.text, PoolingStage):
                self.text.add_prompts(command)
            case Abort(ids):
                self._admission.remove(ids)
                for id in ids:
                    self._remove(id)
            case ResetPrefixCache(external):
                for cache in self._caches:
                    cache.reset(external)
            case AddSpeechText(id, tokens, last) if self.speech:
                self.speech.talker.add_text(id, tokens, last)
                if last:
                    self.text.remove(id)

    def step(self) -> Iterator[EngineCoreOutputs]:
        """If it yields nothing, there is no work until the next command."""
        idle = True
        for outputs in self._operator.before_step():
            idle = False
            yield outputs
        for stage in self._stages:
            for outputs in stage.step():
                idle = False
                for id in outputs.failures:
                    self._remove(id)
                yield outputs
        yield from self._operator.after_step(idle)
        if self._connectors and self._may_move_pages and transfer_pages(self._connectors, idle) and idle:
            yield EngineCoreOutputs()
        if self._workers.serve_other_engines():
            yield EngineCoreOutputs()

    def close(self) -> None:
        self._workers.leave_other_engines()
        if self._may_move_pages:
            store_remaining_pages(self._connectors)

    @property
    def _may_move_pages(self) -> bool:
        return self._operator.has_cache and self.text.holds_its_pages

    def _remove(self, id: int) -> None:
        for stage in self._stages:
            stage.remove(id)


def _draft_planner(loaded: Loaded) -> DraftPlanner | None:
    speculation = loaded.speculation
    if speculation is None:
        return None
    proposer: Proposer
    if not loaded.network.draft:
        proposer = NgramProposer(speculation)
    elif speculation.model_tokens:
        proposer = BestProposer(DraftModelProposer(speculation.model_tokens), NgramProposer(speculation))
    else:
        proposer = DraftModelProposer(speculation.tokens)
    return DraftPlanner(proposer, speculation.tokens, loaded.capacity.decode_rows)
