"""The engine's core for a text encoder. It takes the commands of `EngineCore`, and a step is one packed batch."""

import time
from collections.abc import Iterator

from moonlet.config.engine import EngineConfig
from moonlet.engine.messages import (
    Abort,
    AddPoolingRequest,
    Command,
    CoreInfo,
    EngineCoreOutputs,
    PrefillResult,
    Stats,
)
from moonlet.engine.stages.stage import failure
from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.encoder import LoadedEncoder
from moonlet.scheduler.packing import PackingScheduler
from moonlet.scheduler.scheduler import Limits


class EncoderCore:
    awaits_grammar = False

    def __init__(self, settings: EngineConfig, loaded: LoadedEncoder) -> None:
        self._runner = loaded.runner
        encoder = loaded.runner.encoder
        platform = encoder.ops.platform
        limits = Limits(
            pages=0,
            page_size=PAGE_SIZE,
            sequences=settings.scheduler.max_num_seqs,
            tokens=settings.scheduler.step_tokens(platform.gpu_kernels),
            encoder_cost=0,
            prefix_caching=False,
        )
        self.info = CoreInfo(
            memory=loaded.memory,
            limits=limits,
            vocabulary=encoder.vocabulary,
            voices=[],
            sample_rate=0,
            device=platform.device_name if platform.is_cuda else f"CPU, {loaded.threads} threads",
            kernels=encoder.ops.name,
            kernel_report=encoder.ops.report(),
            on_gpu=platform.gpu_kernels,
        )
        self._scheduler = PackingScheduler(limits.tokens, limits.sequences)
        self._prompts: dict[int, PoolingPrompt] = {}

    @property
    def stats(self) -> Stats:
        return Stats(waiting=self._scheduler.num_waiting)

    def handle(self, command: Command) -> None:
        match command:
            case AddPoolingRequest():
                self._prompts.update(zip(command.ids, command.prompts, strict=True))
                lengths = (len(each.prompt.tokens) for each in command.prompts)
                self._scheduler.add(command.ids, lengths, command.tenant, command.priority)
            case Abort(ids):
                for id in ids:
                    self._prompts.pop(id, None)
                    self._scheduler.remove(id)

    def step(self) -> Iterator[EngineCoreOutputs]:
        ids = self._scheduler.schedule()
        if not ids:
            return
        started = PrefillResult(cached_tokens=0, prompt_logprobs=(), scheduled_at=time.monotonic())
        try:
            results = self._runner.run([self._prompts.pop(id) for id in ids])
        except Exception as error:
            yield EngineCoreOutputs(failures=dict.fromkeys(ids, failure(error)))
        else:
            yield EngineCoreOutputs(pooled=dict(zip(ids, results, strict=True)), prefilled=dict.fromkeys(ids, started))

    def close(self) -> None:
        """An encoder keeps nothing that would have to be stored."""
