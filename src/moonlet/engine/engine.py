"""A loaded model, behind both the server and the Python API."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace

from moonlet.chat.conversation import Conversation
from moonlet.chat.markers import CALLS, THINKING
from moonlet.engine.core import Core
from moonlet.engine.generation import Generation
from moonlet.engine.inputs.attachments import default_options
from moonlet.engine.inputs.intake import Intake, Order
from moonlet.engine.loop import EngineLoop
from moonlet.errors import EngineError, LoadError, RequestError
from moonlet.loading.hardware import Hardware, device_of
from moonlet.loading.load import load
from moonlet.loading.memory_plan import DoesNotFit
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.planner import Layout
from moonlet.loading.progress import shown_progress
from moonlet.media.fetch import Fetcher
from moonlet.media.reader import MediaReader
from moonlet.models.expansion import Expansions
from moonlet.models.prompter import Prompter
from moonlet.ranks.mesh import Mesh
from moonlet.ranks.process_rank import ProcessRank
from moonlet.sampling import SamplingParams
from moonlet.settings import Settings
from moonlet.weights.policy import Policy

_CPU_STREAM_INTERVAL = 0.033  # seconds: text still appears as smoothly as a film


class Engine:
    """Safe to use from many threads. Requests that overlap in time are batched.

    Its methods fetch media, tokenize and compile grammars, so keep them off an event loop.
    """

    def __init__(self, settings: Settings, trusted: bool = False) -> None:
        """If `trusted`, requests come from the operator, and their media may be any file or address."""
        self.settings = settings
        spec, process = ModelSpec.of(settings), ProcessRank.of(settings, os.environ)
        if process.rank:
            raise LoadError(
                f"This process is rank {process.rank}, and only `moonlet serve` can be one of the later ranks."
            )
        self.prompter = _prompter(spec, trusted)
        self.tokenizer = self.prompter.tokenizer
        layout = Layout(spec, Hardware.of(device_of(settings, 0, process.local_size)))

        self._loop = EngineLoop()
        try:
            _prepare(layout)
            self.core = self._start(spec, Mesh(settings, process) if process.size > 1 else None)
        except DoesNotFit as error:
            raise layout.advised(error) from None
        self.close = weakref.finalize(self, self._loop.close)
        self.memory = self.core.loaded.memory
        advice = spec.checkpoint.json("generation_config.json") if settings.generation_config == "auto" else {}
        self.intake = Intake(settings, self.core.loaded, self.prompter, advice)

    @property
    def stopped(self) -> EngineError | None:
        """Why no more requests can be answered, once that is so."""
        return self._loop.stopped

    @property
    def capabilities(self) -> dict[str, object]:
        prompter, speech = self.prompter, self.core.loaded.network.speech
        media = [] if self.settings.language_model_only else [*prompter.slots]
        return {
            "inputs": ["text", *media, *["pdf"] * ("image" in media)],
            "voices": [*speech.voices] if speech else [],
            "reasoning": prompter.markers.thinking is not None,
            "tools": prompter.takes_tools and prompter.markers.calls is not None,
        }

    def order(self, conversation: Conversation, params: SamplingParams, cache_salt: str = "") -> Order:
        conversation = self.intake.resolve(conversation)
        return Order(self.prompter.prompt(conversation), params, cache_salt, conversation)

    def generations(self, order: Order, count: int = 1) -> list[Generation]:
        interval = 0 if self.core.text.runner.overlaps else _CPU_STREAM_INTERVAL
        return [Generation(self._loop, job, interval) for job in self.intake.jobs(order, count)]

    def _start(self, spec: ModelSpec, mesh: Mesh | None) -> Core:
        loop = self._loop
        # Ends every request and every other rank at once, without waiting for the step to end.
        self.abort: Callable[[str], object] = mesh.watch.fail if mesh else lambda why: loop.abandon(EngineError(why))

        def build() -> Core:
            if mesh:
                mesh.watch.start(lambda reason: loop.abandon(EngineError(reason)))
            core = _build(spec, mesh, loop.closing)
            if mesh:
                mesh.watch.busy = lambda: core.busy
            return core

        def finish(fault: EngineError | None) -> None:
            if mesh and fault:
                mesh.watch.fail(str(fault))
            elif mesh and not mesh.watch.failure:
                mesh.close()

        try:
            return loop.start(build, finish)
        except BaseException as error:
            self.abort(str(error) if isinstance(error, LoadError) else "Rank 0 did not finish loading.")
            loop.close()
            raise


def _prepare(layout: Layout) -> None:
    """Refuse what cannot work before the long waits, and download here, where Ctrl-C can interrupt it."""
    spec = layout.spec
    if spec.settings.ranks > 1:
        spec.estimate(Policy())  # raises if the model cannot be split so
    if spec.settings.load_format != "dummy" and spec.checkpoint.lacks_download:
        layout.memory()
        spec.checkpoint.shards()


def _prompter(spec: ModelSpec, trusted: bool) -> Prompter:
    settings = spec.settings
    fetch_limits = settings.max_media_bytes, settings.media_fetch_timeout
    fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path, trusted, *fetch_limits)
    reader = MediaReader(fetcher, settings.max_image_pixels, settings.max_video_frames, settings.max_audio_seconds)
    prompter = spec.prompter(reader)
    prompter.expansions = Expansions(reader.fetch, settings.mm_processor_cache_gb * 2**30)
    try:
        prompter.check_options(default_options(settings) if prompter.slots else {})
    except RequestError as error:  # or else every request with media would get it
        raise LoadError(f"The server's {error}.") from None
    if settings.chat_template:
        prompter.use_template(settings.chat_template)
    if settings.reasoning_parser:
        prompter.markers = replace(prompter.markers, thinking=THINKING[settings.reasoning_parser])
    if settings.tool_call_parser:
        prompter.markers = replace(prompter.markers, calls=CALLS[settings.tool_call_parser])
    return prompter


def _build(spec: ModelSpec, mesh: Mesh | None, interrupted: threading.Event) -> Core:
    with shown_progress() as show:

        def progress(done: int, total: int) -> None:
            if interrupted.is_set():
                raise LoadError("Loading was interrupted.")
            show(done, total)

        return Core(spec.settings, load(spec, progress, mesh))
