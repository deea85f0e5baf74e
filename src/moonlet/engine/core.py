"""The engine's stages, and one step of all of them. It knows nothing of threads, of text or of families."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from moonlet.config.engine import EngineConfig
from moonlet.engine.messages import Abort, Add, Command, CoreInfo, Outputs, ResetPrefixCache, Say, Stats, Steer
from moonlet.engine.stages.stage import Stage
from moonlet.engine.stages.talker import TalkerStage
from moonlet.engine.stages.text import TextStage
from moonlet.engine.stages.transfers import Transfers
from moonlet.engine.stages.vocoder import VocoderStage
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.load import Loaded
from moonlet.models.speech import Speech
from moonlet.scheduler.offloading import OffloadingScheduler
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.worker.forward import Capacity, Forward
from moonlet.worker.predictor import PredictorRunner
from moonlet.worker.runner import Runner
from moonlet.worker.spec_decode.eagle import EagleDrafter
from moonlet.worker.spec_decode.ngram import NgramDrafter
from moonlet.worker.spec_decode.speculator import DraftStats, Speculator
from moonlet.worker.tiers.cache_pages import CachePages
from moonlet.worker.tiers.mover import Mover

_ENCODER_COST_PER_TOKEN = 4  # each rank's encoder budget for a step, as a multiple of the token budget


class Core:
    def __init__(self, settings: EngineConfig, loaded: Loaded) -> None:
        self.loaded = loaded
        limits = Limits(
            pages=loaded.capacity.pages,
            page_size=PAGE_SIZE,
            sequences=loaded.capacity.sequences,
            tokens=loaded.step_tokens,
            encoder_cost=_ENCODER_COST_PER_TOKEN * loaded.step_tokens * settings.parallel.tensor_parallel_size,
            prefix_caching=settings.cache.enable_prefix_caching,
            pp_size=loaded.executor.depth,
        )
        speech, replay, mover = loaded.network.speech, not settings.device.enforce_eager, loaded.executor.mover
        spoken = _speech_stages(speech, limits, loaded.capacity.length, replay, mover) if speech else ()
        self.talker = spoken[0] if spoken else None
        runner = Runner(loaded.executor, _speculator(loaded, replay))
        self.text = TextStage(_scheduler(limits, mover), runner, self.talker)
        self._schedulers: list[Scheduler[Any]] = [stage.scheduler for stage in (self.text, self.talker) if stage]
        self._transfers = mover and Transfers(self.text, self._schedulers)
        self._stages: list[Stage] = [self.text, *spoken]

    @property
    def info(self) -> CoreInfo:
        loaded, decoder, speech = self.loaded, self.loaded.network.decoder, self.loaded.network.speech
        device = decoder.ops.device
        return CoreInfo(
            memory=loaded.memory,
            limits=self.text.scheduler.limits,
            vocabulary=decoder.config.vocabulary,
            voices=[*speech.voices] if speech else [],
            sample_rate=speech.sample_rate if speech else 0,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {loaded.threads} threads",
            kernels=decoder.ops.name,
            on_gpu=loaded.home.backend == "gpu",
        )

    @property
    def stats(self) -> Stats:
        scheduler, pool = self.text.scheduler, self.text.scheduler.pool
        usage = 1 - pool.available / pool.count
        drafts = self.text.runner.speculator.stats if self.text.runner.speculator else DraftStats()
        queues = len(scheduler.running), len(scheduler.waiting)
        offloaded = mover.traffic if (mover := self.loaded.executor.mover) else {}
        return Stats(*queues, usage, scheduler.preemptions, drafts, self.loaded.tiers.traffic, offloaded)

    def obey(self, command: Command) -> None:
        match command:
            case Steer():
                self.text.steer(command)
            case Add(ids, request) if request.script and self.talker:
                self.talker.recite(ids, request)
            case Add():
                self.text.add(command)
            case Abort(ids):
                for id in ids:
                    self._remove(id)
            case ResetPrefixCache(external):
                for scheduler in self._schedulers:
                    scheduler.forget(external)
            case Say(id, tokens, last) if self.talker:
                self.talker.say(id, tokens, last)
                if last:
                    self.text.remove(id)

    def step(self) -> Iterator[Outputs]:
        """If it yields nothing, there is no work until the next command."""
        idle = True
        for stage in self._stages:
            for outputs in stage.step():
                idle = False
                for id in outputs.failures:
                    self._remove(id)
                yield outputs
        if self._transfers and self._transfers.step(idle) and idle:
            yield Outputs()

    def close(self) -> None:
        if self._transfers:
            self._transfers.close()

    def _remove(self, id: int) -> None:
        for stage in self._stages:
            stage.remove(id)


def _scheduler(limits: Limits, mover: Mover | None) -> Scheduler[Any]:
    return OffloadingScheduler(limits, mover) if mover else Scheduler(limits)


def _speculator(loaded: Loaded, replay: bool) -> Speculator | None:
    if not (asked := loaded.speculation):
        return None
    draft, capacity = loaded.network.draft, loaded.capacity
    drafter = EagleDrafter(draft, loaded.executor, capacity, replay, asked.tokens) if draft else NgramDrafter(asked)
    return Speculator(drafter, asked.tokens, capacity.rows)


def _speech_stages(
    speech: Speech, limits: Limits, context: int, replay: bool, mover: Mover | None
) -> tuple[TalkerStage, VocoderStage]:
    # The talker reads at most the whole prompt, a page of rows that open the answer, and its frames.
    extra = PAGE_SIZE + (speech.sampling.max_tokens or 0)
    limits = replace(limits, pages=limits.pages + extra // PAGE_SIZE + 1, pp_size=1)
    forward = Forward(speech.talker, Capacity(limits.pages, limits.sequences, context + extra), replay)
    vocoder = VocoderStage(speech)
    predict = PredictorRunner(speech.predictor, limits.sequences, replay)
    scheduler = _scheduler(limits, mover and mover.beside(CachePages(forward.page_views)))
    return TalkerStage(speech, scheduler, forward, predict, vocoder), vocoder
