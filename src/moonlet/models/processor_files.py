"""Reads the settings of a checkpoint's processor, tokenizer and generation from their files.

Versions of transformers save them in different files, and merge tools leave old files beside new ones. Where two
files say the same thing, the one in the newer layout counts, as it does in transformers.
"""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from moonlet.inputs.chat.tokenizer import AddedTokens
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.config_schema import (
    FiniteFloat,
    JsonConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    Probability,
    as_list,
    parse_config,
)

T = TypeVar("T")

ProcessorPart = Literal["image_processor", "video_processor", "feature_extractor"]
PerChannel = FiniteFloat | Annotated[list[FiniteFloat], Meta(min_length=3, max_length=3)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ImageNormalization(JsonConfig, kw_only=True):
    """The keys that all image processors share."""

    image_mean: PerChannel = 0.5
    image_std: PerChannel = 0.5

    @property
    def mean(self) -> list[float]:
        return self.image_mean if isinstance(self.image_mean, list) else [self.image_mean] * 3

    @property
    def std(self) -> list[float]:
        return self.image_std if isinstance(self.image_std, list) else [self.image_std] * 3


class _EndTokens(JsonConfig, kw_only=True):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


class _GenerationConfig(_EndTokens, kw_only=True):
    temperature: NonNegativeFloat | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: PositiveFloat | None = None


class _NamedTemplate(JsonConfig):
    name: str
    template: str


class _TemplateFile(JsonConfig):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class _SavedToken(JsonConfig):
    content: str
    special: bool = True


class _TokenizerJsonToken(_SavedToken, kw_only=True):
    id: NonNegativeInt


class _TokenizerConfig(JsonConfig):
    """The keys of tokenizer_config.json, some of which the older special_tokens_map.json has too."""

    added_tokens_decoder: dict[int, _SavedToken] = {}
    additional_special_tokens: list[str | _SavedToken] = []
    extra_special_tokens: list[str | _SavedToken] | dict[str, str | _SavedToken] = []
    bos_token: str | _SavedToken | None = None
    eos_token: str | _SavedToken | None = None
    pad_token: str | _SavedToken | None = None
    unk_token: str | _SavedToken | None = None


def read_processor(checkpoint: Checkpoint, schema: type[T], part: ProcessorPart = "image_processor") -> T:
    name, path, contents = _find_processor(checkpoint, part)
    return parse_config(contents, schema, checkpoint.describe(name), path)


def processor_config(checkpoint: Checkpoint, part: ProcessorPart = "image_processor") -> Any:
    """Returns a processor's settings unchecked, for a hash that must cover all of them."""
    return _find_processor(checkpoint, part)[2]


def advised_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what generation_config.json sets, by the names of `SamplingParams`."""
    config = checkpoint.parse(_GenerationConfig, "generation_config.json")
    return {key: getattr(config, key) for key in _SAMPLING_KEYS if getattr(config, key) is not None}


def eos_token_ids(checkpoint: Checkpoint) -> set[int]:
    configs = [checkpoint.parse(_EndTokens, name) for name in ("generation_config.json", "config.json")]
    return {token for config in configs for token in as_list(config.eos_token_id)}


def chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    names = ["chat_template.json", "processor_config.json", "tokenizer_config.json"]
    if checkpoint.tokenizer_files:  # the template of --tokenizer comes before that of the model's processor
        names = ["chat_template.json", "tokenizer_config.json", "processor_config.json"]
    for name in names:
        template = checkpoint.parse(_TemplateFile, name).chat_template
        if isinstance(template, list):
            template = {each.name: each.template for each in template}
        if template:
            return template.get("default") if isinstance(template, dict) else template
    return None


def token_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns `eos_token` and its like, which templates use as variables. A checkpoint may define any such key."""
    names = {}
    for file in "special_tokens_map.json", "tokenizer_config.json":
        contents = checkpoint.json(file)
        parse_config(contents, _TokenizerConfig, checkpoint.describe(file))  # this checks the usual ones
        for key, value in contents.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                names[key] = text
    return names


def added_tokens(checkpoint: Checkpoint, tokenizer_json: Config | None = None) -> AddedTokens:
    """Gathers the added tokens from the oldest file to the newest."""
    config = checkpoint.parse(_TokenizerConfig, "tokenizer_config.json")
    old_config = checkpoint.parse(_TokenizerConfig, "special_tokens_map.json")
    special = {
        *token_names(checkpoint).values(),
        *(_listed_special_tokens(config) or _listed_special_tokens(old_config)),
    }

    old_ids = checkpoint.parse(dict[str, NonNegativeInt], "added_tokens.json")
    tokens = {id: _SavedToken(text, special=text in special) for text, id in old_ids.items()}
    tokens |= config.added_tokens_decoder
    if tokenizer_json:
        listed = tokenizer_json.get("added_tokens") or []
        file = checkpoint.describe("tokenizer.json")
        tokens |= {token.id: token for token in parse_config(listed, list[_TokenizerJsonToken], file, "added_tokens")}
    return {id: {"content": token.content, "special": token.special} for id, token in tokens.items()}


def _listed_special_tokens(config: _TokenizerConfig) -> list[str]:
    extra = config.extra_special_tokens
    tokens = [*config.additional_special_tokens, *(extra.values() if isinstance(extra, dict) else extra)]
    return [token if isinstance(token, str) else token.content for token in tokens]


def _find_processor(checkpoint: Checkpoint, part: ProcessorPart) -> tuple[str, str, Any]:
    """Returns the file that has a processor's settings, their path in it, and the settings."""
    if section := checkpoint.json("processor_config.json").get(part):
        return "processor_config.json", part, section
    if part == "video_processor" and (contents := checkpoint.json("video_preprocessor_config.json")):
        return "video_preprocessor_config.json", "", contents
    return "preprocessor_config.json", "", checkpoint.json("preprocessor_config.json")
