"""The engine's stages, and one step of all of them. It knows nothing of threads or of families."""

from collections.abc import Iterator
from dataclasses import replace

from moonlet.engine.stages.stage import Job, Output, Stage, is_last
from moonlet.engine.stages.talker import TalkerStage
from moonlet.engine.stages.text import TextStage
from moonlet.engine.stages.vocoder import VocoderStage
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.load import Loaded
from moonlet.models.speech import Speech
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
        self.text = TextStage(Scheduler(limits), Runner(loaded.executor), spoken[0] if spoken else None)
        self.stages: list[Stage] = [self.text, *spoken]

    @property
    def busy(self) -> bool:
        return any(stage.busy for stage in self.stages)

    def add(self, id: int, job: Job) -> None:
        self.text.add(id, job)

    def remove(self, id: int) -> None:
        for stage in self.stages:
            stage.remove(id)

    def step(self) -> Iterator[tuple[int, Output]]:
        """A request that ends or fails is removed from every stage."""
        for stage in self.stages:
            for id, output in stage.step() if stage.busy else ():
                if is_last(output):
                    self.remove(id)
                yield id, output


def _speech_stages(speech: Speech, limits: Limits, context: int, replay: bool) -> tuple[TalkerStage, VocoderStage]:
    # The talker reads at most the whole prompt, a page of rows that open the answer, and its frames.
    extra = PAGE_SIZE + (speech.sampling.max_tokens or 0)
    limits = replace(limits, pages=limits.pages + extra // PAGE_SIZE + 1, prefix_caching=False, pp_size=1)
    forward = Forward(speech.talker, Capacity(limits.pages, limits.sequences, context + extra), replay)
    vocoder = VocoderStage(speech)
    predict = PredictorRunner(speech.predictor, limits.sequences, replay)
    return TalkerStage(speech, Scheduler(limits), forward, predict, vocoder), vocoder
