"""A loaded model, behind both the server and the Python API."""

import threading
import weakref
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from moonlet.chat.conversation import Conversation
from moonlet.chat.markers import CALLS, THINKING
from moonlet.engine.attachments import default_options
from moonlet.engine.core import Core
from moonlet.engine.generation import Generation
from moonlet.engine.intake import Intake, Order
from moonlet.engine.loading import load
from moonlet.engine.worker import Worker
from moonlet.errors import LoadError, RequestError
from moonlet.media.fetch import Fetcher
from moonlet.media.reader import MediaReader
from moonlet.models.family import Family
from moonlet.models.prompter import Prompter
from moonlet.models.registry import family_of
from moonlet.sampling import SamplingParams
from moonlet.settings import Settings
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.formats import quantization_of


class Engine:
    """Safe to use from many threads. Requests that overlap in time are batched.

    Its methods fetch media, tokenize and compile grammars, so keep them off an event loop.
    """

    def __init__(self, settings: Settings, trusted: bool = False) -> None:
        """If `trusted`, requests come from the operator, and their media may be any file or address."""
        self.settings = settings
        checkpoint = Checkpoint(settings.model, settings.revision, settings.download_dir)
        family = family_of(checkpoint)
        quantization_of(checkpoint.config)  # a format that we lack is refused before its download
        self.prompter = _prompter(settings, checkpoint, family, trusted)
        self.tokenizer = self.prompter.tokenizer
        if settings.load_format != "dummy":
            checkpoint.shards()  # downloads here, where Ctrl-C can interrupt it

        self._worker = Worker()
        self.core = self._worker.start(partial(_build, settings, checkpoint, family, self._worker.closing))
        self.close = weakref.finalize(self, self._worker.close)
        self.memory = self.core.loaded.memory
        advice = checkpoint.json("generation_config.json") if settings.generation_config == "auto" else {}
        self.intake = Intake(settings, self.core.loaded, self.prompter, advice)

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def order(self, conversation: Conversation, params: SamplingParams, cache_salt: str = "") -> Order:
        conversation = self.intake.resolve(conversation)
        return Order(self.prompter.prompt(conversation), params, cache_salt, conversation)

    def generations(self, order: Order, count: int = 1) -> list[Generation]:
        return [Generation(self._worker, job) for job in self.intake.jobs(order, count)]


def _prompter(settings: Settings, checkpoint: Checkpoint, family: Family, trusted: bool) -> Prompter:
    fetch_limits = settings.max_media_bytes, settings.media_fetch_timeout
    fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path, trusted, *fetch_limits)
    reader = MediaReader(fetcher, settings.max_image_pixels, settings.max_video_frames, settings.max_audio_seconds)
    prompter = family.prompter(checkpoint, reader)
    prompter.keep_prepared_media(settings.mm_processor_cache_gb * 2**30)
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


def _build(settings: Settings, checkpoint: Checkpoint, family: Family, interrupted: threading.Event) -> Core:
    columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=None)

    def progress(done: int, total: int) -> None:
        if interrupted.is_set():
            raise LoadError("Loading was interrupted.")
        bar.start()  # not before the survey has passed, so that its error stands alone
        bar.update(task, completed=done, total=total)

    try:
        return Core(settings, load(settings, checkpoint, family, progress))
    finally:
        if bar.live.is_started:
            bar.stop()
