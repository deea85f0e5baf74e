"""A loaded model behind both the server and the Python API: it checks requests and starts them."""

import random
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from moonlet.chat.conversation import Conversation
from moonlet.chat.markers import Markers
from moonlet.chat.parser import Parser
from moonlet.chat.writer import ReplyWriter
from moonlet.engine.core import Core
from moonlet.engine.generation import Generation
from moonlet.engine.loading import load
from moonlet.engine.stage import Job
from moonlet.engine.worker import Worker
from moonlet.errors import LoadError, RequestError
from moonlet.media.fetch import Fetcher
from moonlet.media.reader import MediaReader
from moonlet.models.family import Family
from moonlet.models.registry import family_of
from moonlet.prompt import Prompt
from moonlet.runner.runner import Request
from moonlet.sampling import SamplingParams
from moonlet.settings import Settings
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.formats import quantization_of

_ADVISED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Engine:
    """Safe to use from many threads. Requests that overlap in time are batched."""

    def __init__(self, settings: Settings, trusted: bool = False) -> None:
        """If `trusted`, requests come from the operator, and their media may be any file or address."""
        self.settings = settings
        checkpoint = Checkpoint(settings.model, settings.revision, settings.download_dir)
        family = family_of(checkpoint)
        fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path, trusted)
        self.prompter = family.prompter(checkpoint, MediaReader(fetcher))
        self.tokenizer = self.prompter.tokenizer
        advice = checkpoint.json("generation_config.json") if settings.generation_config == "auto" else {}
        self._advice: dict[str, Any] = {name: advice[name] for name in _ADVISED if name in advice}
        self._seeds = random.Random(settings.seed)

        if settings.load_format != "dummy":
            quantization_of(checkpoint.config)  # a format that we lack is refused before its download
            checkpoint.shards()  # downloads here, where Ctrl-C can interrupt it
        self._worker = Worker()
        self.core = self._worker.start(partial(_build, settings, checkpoint, family, self._worker.closing))
        self.memory, self.vocabulary = self.core.loaded.memory, self.core.loaded.network.decoder.config.vocabulary
        self.prompter.video_tokens = min(settings.max_video_tokens, self.memory.context_length * 3 // 4)
        self.close = weakref.finalize(self, self._worker.close)

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def chat(self, conversation: Conversation, params: SamplingParams, cache_salt: str = "") -> Generation:
        """Fetches and decodes media, so it may take a while: keep it off an event loop."""
        options = {**self.settings.mm_processor_kwargs, **conversation.media_options}
        prompt = self.prompter.prompt(replace(conversation, media_options=options))
        markers = self.prompter.markers if conversation.tools else replace(self.prompter.markers, calls=None)
        parser = Parser(markers, self.tokenizer, self.prompter.opens_reasoning(prompt.tokens))
        return self._generation(prompt, parser, params, cache_salt, "messages", conversation.voice)

    def complete(self, tokens: Sequence[int], params: SamplingParams, cache_salt: str = "") -> Generation:
        return self._generation(Prompt(tokens), Parser(Markers(), self.tokenizer), params, cache_salt, "prompt")

    def _generation(
        self, prompt: Prompt, parser: Parser, params: SamplingParams, cache_salt: str, field: str, voice: str | None = None
    ) -> Generation:
        length, limit = len(prompt.tokens), self.memory.context_length
        if not length:
            raise RequestError("is empty", field)
        if length >= limit:
            # Agents recognise this wording, and shorten their history when they see it.
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. However, the prompt has {length} tokens, "
                "which leaves no room for a reply.",
                field,
            )
        for name, tokens in (
            (field, prompt.tokens),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
        ):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
                raise RequestError(f"token ids must be from 0 to {self.vocabulary - 1}", name)
        for name in "logprobs", "prompt_logprobs":
            if (getattr(params, name) or 0) > self.settings.max_logprobs:
                raise RequestError(f"at most {self.settings.max_logprobs} alternatives (--max-logprobs)", name)

        defaults = self._advice | {"seed": self._seeds.getrandbits(64)}
        params = replace(params, **{name: value for name, value in defaults.items() if getattr(params, name) is None})
        ends = () if params.ignore_eos else (token for token in self.prompter.stop_tokens if token < self.vocabulary)
        stop_tokens = frozenset({*ends, *params.stop_token_ids})
        params = replace(
            params, max_tokens=min(limit if params.max_tokens is None else params.max_tokens, limit - length)
        )
        job = Job(
            Request(prompt, params, stop_tokens, cache_salt),
            ReplyWriter(parser, params, prompt.tokens, stop_tokens),
            voice,
        )
        return Generation(self._worker, job)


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
