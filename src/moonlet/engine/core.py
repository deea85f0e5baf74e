"""The engine's stages, and one step of all of them. It knows nothing of threads, of text or of families."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from moonlet.engine.messages import Abort, Add, Command, CoreInfo, Outputs, ResetPrefixCache, Say, Stats, Steer
from moonlet.engine.stages.stage import Stage
from moonlet.engine.stages.talker import TalkerStage
from moonlet.engine.stages.text import TextStage
from moonlet.engine.stages.vocoder import VocoderStage
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.load import Loaded
from moonlet.models.speech import Speech
from moonlet.runner.drafts.eagle import EagleDrafter
from moonlet.runner.drafts.ngram import NgramDrafter
from moonlet.runner.drafts.speculator import DraftStats, Speculator
from moonlet.runner.forward import Capacity, Forward
from moonlet.runner.predictor import PredictorRunner
from moonlet.runner.runner import Runner
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.settings import Settings

_ENCODER_COST_PER_TOKEN = 4  # each rank's encoder budget for a step, as a multiple of the token budget


class Core:
    def __init__(self, settings: Settings, loaded: Loaded) -> None:
        self.loaded = loaded
        limits = Limits(
            pages=loaded.capacity.pages,
            page_size=PAGE_SIZE,
            sequences=loaded.capacity.sequences,
            tokens=loaded.step_tokens,
            encoder_cost=_ENCODER_COST_PER_TOKEN * loaded.step_tokens * settings.tensor_parallel_size,
            prefix_caching=settings.enable_prefix_caching,
            pp_size=loaded.executor.depth,
        )
        speech, replay = loaded.network.speech, not settings.enforce_eager
        spoken = _speech_stages(speech, limits, loaded.capacity.length, replay) if speech else ()
        self.talker = spoken[0] if spoken else None
        self.text = TextStage(Scheduler(limits), Runner(loaded.executor, _speculator(loaded, replay)), self.talker)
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
        return Stats(*queues, usage, scheduler.preemptions, drafts, self.loaded.tiers.traffic)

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
            case ResetPrefixCache():
                self.text.scheduler.pool.forget()
                if self.talker:
                    self.talker.scheduler.pool.forget()
            case Say(id, tokens, last) if self.talker:
                self.talker.say(id, tokens, last)
                if last:
                    self.text.remove(id)

    def step(self) -> Iterator[Outputs]:
        """If it yields nothing, there is no work until the next command."""
        for stage in self._stages:
            for outputs in stage.step():
                for id in outputs.failures:
                    self._remove(id)
                yield outputs

    def _remove(self, id: int) -> None:
        for stage in self._stages:
            stage.remove(id)


def _speculator(loaded: Loaded, replay: bool) -> Speculator | None:
    if not (asked := loaded.speculation):
        return None
    draft, capacity = loaded.network.draft, loaded.capacity
    drafter = EagleDrafter(draft, loaded.executor, capacity, replay, asked.tokens) if draft else NgramDrafter(asked)
    return Speculator(drafter, asked.tokens, capacity.rows)


def _speech_stages(speech: Speech, limits: Limits, context: int, replay: bool) -> tuple[TalkerStage, VocoderStage]:
    # The talker reads at most the whole prompt, a page of rows that open the answer, and its frames.
    extra = PAGE_SIZE + (speech.sampling.max_tokens or 0)
    limits = replace(limits, pages=limits.pages + extra // PAGE_SIZE + 1, pp_size=1)
    forward = Forward(speech.talker, Capacity(limits.pages, limits.sequences, context + extra), replay)
    vocoder = VocoderStage(speech)
    predict = PredictorRunner(speech.predictor, limits.sequences, replay)
    return TalkerStage(speech, Scheduler(limits), forward, predict, vocoder), vocoder
