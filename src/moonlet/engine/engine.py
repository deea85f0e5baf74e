"""A loaded model, behind both the server and the Python API."""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from moonlet.common.errors import EngineError, LoadError, RequestError
from moonlet.common.pooling import PoolingParams, Task
from moonlet.common.sampling import SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.adapters import AdapterRegistry, NamedAdapter
from moonlet.engine.attachments import default_options
from moonlet.engine.control import EngineControl
from moonlet.engine.core_client import EngineProcess
from moonlet.engine.data_parallel.router import DataParallelRouter
from moonlet.engine.intake import Intake, operators_sampling
from moonlet.engine.loop import EngineLoop
from moonlet.engine.messages import CoreClient, CoreInfo, ResetPrefixCache, Stats
from moonlet.engine.outputs import OutputProcessor
from moonlet.engine.pooling.intake import PoolingInput, PoolingIntake, choose_template
from moonlet.engine.pooling.jobs import PoolingJob, PoolingProcessor
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.inputs.account import UNLIMITED, Account
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.formats import check_markers
from moonlet.inputs.chat.markers import CALLS, THINKING
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import Prompt
from moonlet.ipc.fork_server import ForkServer
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.expansion import Expansions
from moonlet.models.prompter import Prompter

T = TypeVar("T")

_CPU_STREAM_INTERVAL = 0.033  # seconds: text still appears as smoothly as a film
_WORK_OF_TASK = {
    "generate": "generate text",
    "embed": "give embeddings",
    "score": "rerank or score documents",
    "classify": "classify texts",
    "token_embed": "embed each token",
    "token_classify": "classify each token",
}
_FORKED = "This process is a fork of the one that loaded the model. Load it after the fork, or use threads."


class Engine:
    """Safe to use from many threads. Requests that overlap in time are batched.

    Its methods fetch media, tokenize and compile grammars, so keep them off an event loop.
    """

    def __init__(
        self,
        settings: EngineConfig,
        trusted: bool = False,
        fork_server: ForkServer | None = None,
        outputs: OutputProcessor | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        """If `trusted`, requests come from the operator, and their media may be any file or address.

        If the core is to have a process of its own, a `fork_server` starts that sooner. `outputs` takes the place of
        the usual processor, as a `Relay` does. `meanwhile` is called on this thread while the core loads.
        """
        spec = ModelSpec.of(settings)
        process = ProcessRank.of(settings, os.environ)
        rank = process.rank or settings.parallel.local_engines.start * settings.parallel.ranks
        if rank:
            raise LoadError(f"This process is rank {rank}, and only `moonlet serve` can be one of the later ranks.")
        operators_sampling(settings)  # so that a wrong value shows before the long wait
        self.adapters = AdapterRegistry(spec)

        self.outputs = outputs or output_processor_for(spec)
        start_core = partial(_start_core, spec, self.outputs, process, fork_server)
        if fork_server:  # A request is waiting, and reading a large tokenizer takes as long as mapping the weights.
            self.prompter, self.client = _start_during(partial(make_prompter, spec, trusted), start_core)
        else:  # A fault in the tokenizer or the template shows before the long wait.
            self.prompter = make_prompter(spec, trusted)
            self.client = _start_during(meanwhile, start_core)[1] if meanwhile else start_core()
        self._set_up_front(spec)
        self.control = EngineControl(spec, self.outputs, self.adapters, speaks=bool(self.info.voices))
        _engines.add(self)
        try:
            self.adapters.connect(self.outputs.calls)
        except BaseException:
            self.close()
            raise

    def _set_up_front(self, spec: ModelSpec) -> None:
        """`prompter`, `outputs` and `client` must be there."""
        self.settings = spec.settings
        self.tasks = spec.tasks
        self.stored_quantization = spec.checkpoint.quantization
        self.tokenizer = self.prompter.tokenizer
        self.outputs.send = self.client.send
        self.abort = self.client.abort
        self.info = self.client.info
        self.close = weakref.finalize(self, _close, self.client, self.prompter.reader)
        self.memory = self.info.memory
        self.intake = Intake(spec.settings, self.info, self.prompter)
        self.pooling = PoolingIntake(spec, self.prompter, self.intake) if spec.pooling else None

    @property
    def stopped(self) -> EngineError | None:
        """Why no more requests can be answered, once that is so."""
        return self.outputs.stopped

    @property
    def has_changed(self) -> bool:
        """Whether the engine differs from one that has just been started."""
        return self.adapters.has_changed or self.control.has_changed

    @property
    def cores(self) -> list[tuple[CoreInfo, Stats]]:
        """Describes each data-parallel rank."""
        if isinstance(self.client, DataParallelRouter):
            return [(self.client.infos[engine], stats) for engine, stats in enumerate(self.client.stats)]
        return [(self.info, self.outputs.stats)]

    @property
    def capabilities(self) -> dict[str, object]:
        return capabilities_of(self.settings, self.tasks, self.prompter, self.info.voices)

    def require(self, task: Task) -> None:
        """Refuses a task that this model does not do, and says what it does."""
        if task not in self.tasks:
            *others, last = (work for each, work in _WORK_OF_TASK.items() if each in self.tasks)
            able = f"{', '.join(others)} and {last}" if others else last
            raise RequestError(f"this model cannot {_WORK_OF_TASK[task]}; it can only {able}", "model")

    def encode_plain(self, text: str, add_special_tokens: bool = True, account: Account = UNLIMITED) -> list[int]:
        """A pooling model's special tokens may also follow the text, as [SEP] does."""
        tokens = self.prompter.encode_plain(text, add_special_tokens, account)
        return [*tokens, *self.pooling.special_tokens.closing] if self.pooling and add_special_tokens else tokens

    def pool(
        self,
        inputs: Sequence[PoolingInput],
        params: PoolingParams,
        tenant: str = "",
        account: Account = UNLIMITED,
        field: Callable[[int], str] = "input[{}]".format,
        like: Conversation | None = None,
    ) -> PoolingJob:
        """Prepares the embeddings, scores or classes of some inputs. The task is "embed" unless `params` names one.

        `field` says what an error calls an input. `like` has the template variables and the media options of the inputs
        that are no conversations.
        """
        params = replace(params, task=params.task or "embed")
        assert params.task
        self.require(params.task)
        if self.stopped:
            raise self.stopped
        assert self.pooling and isinstance(self.outputs, PoolingProcessor)
        return PoolingJob(self.pooling.request(inputs, params, tenant, account, field, like), self.outputs)

    def prompt(self, conversation: Conversation, tenant: str = "") -> Prompt:
        return self.prompter.prompt(self.intake.resolve(replace(conversation, tenant=tenant)))

    def request(
        self,
        asked: Conversation | Prompt,
        params: SamplingParams,
        cache_salt: str = "",
        tenant: str = "",
        adapter: NamedAdapter | None = None,
    ) -> Request:
        self.require("generate")
        if self.stopped:
            raise self.stopped
        if self.control.lost_weights:
            raise EngineError(self.control.lost_weights)
        if isinstance(asked, Prompt):
            request = self.intake.request(asked, params, cache_salt, tenant)
        else:
            conversation = self.intake.resolve(replace(asked, tenant=tenant, answer_format=params.structured_outputs))
            request = self.intake.request(self.prompter.prompt(conversation), params, cache_salt, tenant, conversation)
        return self.adapters.apply(request, adapter)

    def recital(
        self,
        text: str,
        voice: str,
        cue: str,
        params: SamplingParams,
        tenant: str = "",
        adapter: NamedAdapter | None = None,
    ) -> Request:
        """Makes a request to have `text` spoken as it is, as though it were the answer to a user's `cue`."""
        conversation = Conversation([Message("user", cue)], voice=voice)
        request = self.request(conversation, replace(params, max_tokens=0), tenant=tenant, adapter=adapter)
        return replace(request, script=self.tokenizer.encode_text(text))

    def reset_prefix_cache(self, external: bool = False) -> None:
        """Later requests find nothing in the cache, nor if `external` in its slower tiers. Running ones go on."""
        self.client.send(ResetPrefixCache(external))

    def replies(self, requests: Sequence[Request]) -> Replies:
        return Replies(requests, self.intake, self.outputs, 0 if self.info.on_gpu else _CPU_STREAM_INTERVAL)


def capabilities_of(
    settings: EngineConfig, tasks: frozenset[Task], prompter: Prompter, voices: Sequence[str]
) -> dict[str, object]:
    media = [] if settings.model.language_model_only else [*prompter.slots]
    documents = ["pdf"] if "image" in media else []
    generates = "generate" in tasks
    return {
        "tasks": sorted(tasks),
        "inputs": ["text", *media, *documents],
        "voices": voices,
        "reasoning": generates and prompter.markers.thinking is not None,
        "tools": generates and prompter.takes_tools and prompter.markers.calls is not None,
    }


def output_processor_for(spec: ModelSpec) -> OutputProcessor:
    return PoolingProcessor(spec.settings.parallel.data_parallel_size) if spec.pooling else OutputProcessor()


def _start_core(
    spec: ModelSpec, front: OutputProcessor, process: ProcessRank, fork_server: ForkServer | None
) -> CoreClient:
    if spec.settings.parallel.data_parallel_size > 1:
        return DataParallelRouter(spec, front)
    if spec.settings.device.engine_process:
        child = fork_server.fork() if fork_server else None
        return EngineProcess(front, child=child).load(spec.settings, process)
    return EngineLoop(spec, front, process)


def _start_during(work: Callable[[], T], start_core: Callable[[], CoreClient]) -> tuple[T, CoreClient]:
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(start_core)
        try:
            result = work()
        except BaseException:
            if starting.exception() is None:
                starting.result().close()
            raise
        return result, starting.result()


def _close(client: CoreClient, reader: MediaReader) -> None:
    reader.close()
    client.close()


def make_prompter(spec: ModelSpec, trusted: bool) -> Prompter:
    settings = spec.settings
    reader = MediaReader(settings.media, trusted)
    prompter = spec.prompter(reader)
    prompter.expansions = Expansions(reader, settings.media.mm_processor_cache_gb * 2**30)
    try:
        prompter.check_options(default_options(settings) if prompter.slots else {})
    except RequestError as error:  # or else every request with media would get it
        raise LoadError(f"The server's {error}.") from None
    if settings.chat.chat_template:
        prompter.use_template(settings.chat.chat_template)
    if spec.pooling:
        choose_template(spec, prompter)
    if settings.chat.reasoning_parser:
        prompter.markers = replace(prompter.markers, thinking=THINKING[settings.chat.reasoning_parser])
    if settings.chat.tool_call_parser:
        prompter.markers = replace(prompter.markers, calls=CALLS[settings.chat.tool_call_parser])
    check_markers(prompter.markers, prompter.tokenizer)
    return prompter


def _after_fork() -> None:
    """The child has none of the engine's threads, so it would wait for them for ever."""
    for engine in _engines:
        engine.close.detach()
        engine.outputs.stop(EngineError(_FORKED))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
