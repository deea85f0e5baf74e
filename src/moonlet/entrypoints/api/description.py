"""What can be said of a model from its files on disk, without loading its weights."""

import asyncio
import hashlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import capabilities_of, make_prompter
from moonlet.entrypoints.api.transport import Json
from moonlet.loading.hardware import Hardware
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.loading.planner import Layout
from moonlet.models.prompter import Prompter
from moonlet.weights.gguf.variants import variants

_ELEMENT_BYTES = {"16-bit": 2, "float32": 4}


@dataclass(frozen=True)
class ModelSummary:
    """What the files' headers say."""

    tasks: frozenset[str]
    family: str
    is_gguf: bool
    quantization: str
    parameters: int
    hidden_size: int
    model_length: int
    files: list[Path]
    version: str  # it changes whenever those files do
    size: int
    modified: float


@dataclass(frozen=True)
class PromptAbilities:
    """What the tokenizer and the chat template say, which take longer to read."""

    capabilities: Json
    template: str
    tokenizer_info: Json


class ModelDescription:
    """Each part is read once, and again if the weight files have changed. It raises what loading would raise."""

    def __init__(self, settings: EngineConfig) -> None:
        self.settings = settings.with_flags(local_files_only=True)
        self._summary: ModelSummary | None = None
        self.known_abilities: PromptAbilities | None = None
        self._lock = asyncio.Lock()

    async def summary(self) -> ModelSummary:
        async with self._lock:
            if self._summary is None or self._summary.version != _version(self._summary.files):
                self.known_abilities = None
                self._summary = await asyncio.to_thread(_summarize, self.settings)
            return self._summary

    async def last_summary(self) -> ModelSummary:
        """This is for a model that is loaded, whose files may since have been replaced or deleted."""
        return self._summary or await self.summary()

    async def abilities(self) -> PromptAbilities:
        await self.summary()
        async with self._lock:
            if self.known_abilities is None:
                self.known_abilities = await asyncio.to_thread(_read_abilities, self.settings)
            return self.known_abilities


def _summarize(settings: EngineConfig) -> ModelSummary:
    spec = ModelSpec.of(settings, update=False)
    checkpoint = spec.checkpoint
    needs = Layout(spec, Hardware(gpus=0, memory=0)).whole
    files = [] if spec.has_dummy_weights else checkpoint.shards()
    try:
        stats = [file.stat() for file in files]
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return ModelSummary(
        tasks=spec.tasks,
        family=str(checkpoint.config.get("model_type", "")),
        is_gguf=checkpoint.quantization == "gguf",
        quantization=next(iter(variants(checkpoint.weight_files)), None) or needs.weight_formats,
        parameters=_count_parameters(needs),
        hidden_size=needs.hidden_size,
        model_length=needs.model_length,
        files=files,
        version=_version(files),
        size=sum(stat.st_size for stat in stats),
        modified=max((stat.st_mtime for stat in stats), default=0),
    )


def _count_parameters(needs: MemoryNeeds) -> int:
    """Norms and biases are left out, since they add only a few parts in ten thousand."""
    count = 0
    for weight in needs.weights:
        if weight.entry and weight.essential_bytes:
            count += weight.entry.records * sum(matrix.outputs * matrix.inputs for matrix in weight.entry.specs)
        elif weight.format_name in _ELEMENT_BYTES:  # a table that is not packed
            count += weight.essential_bytes // _ELEMENT_BYTES[weight.format_name]
    return count


def _version(files: list[Path]) -> str:
    try:
        identities = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError:
        return ""
    return hashlib.sha256(ascii(identities).encode()).hexdigest()


def _read_abilities(settings: EngineConfig) -> PromptAbilities:
    spec = ModelSpec.of(settings, update=False)
    prompter = make_prompter(spec, trusted=False)
    with closing(prompter.reader):
        capabilities = capabilities_of(settings, spec.tasks, prompter, spec.voices())
        return PromptAbilities(capabilities, prompter.template_source or "", describe_tokenizer(prompter))


def describe_tokenizer(prompter: Prompter) -> Json:
    tokenizer_class = type(prompter.tokenizer).__name__
    return {**prompter.token_names, "tokenizer_class": tokenizer_class, "chat_template": prompter.template_source}
