"""Finds out whether a checkpoint pools, and how, from its config.json and its sentence-transformers files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from moonlet.common.errors import LoadError
from moonlet.common.pooling import PoolingTask
from moonlet.config.model import ModelConfig
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import (
    JsonConfig,
    NonNegativeInt,
    OneOrMoreNames,
    PositiveFloat,
    PositiveInt,
    as_list,
    parse_config,
)

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
OutputActivation = Literal["identity", "sigmoid", "softmax", "tanh", "normalize"]

# Older files have a switch for each mode. Where several are on, their results are joined in this order.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VLLM_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_TORCH_ACTIVATIONS: dict[str, OutputActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_ACTIVATION_OF_PROBLEM: dict[str | None, OutputActivation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}
_KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")


class DenseSpec(NamedTuple):
    """A linear layer after the pooling, which has a folder of its own."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: OutputActivation


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task: Literal["embed", "classify", "token_classify"]
    is_encoder: bool  # It attends both ways and keeps no cache. The other pooling models are decoders.
    modes: Sequence[PoolingMode]
    activation: OutputActivation  # It is applied if a request says `use_activation`.
    uses_activation: bool = True  # This is the default of that.
    width: int  # The number of values in a result.
    max_length: int | None = None

    # These describe an embedding model.
    dense: Sequence[DenseSpec] = ()
    default_dimensions: int | None = None
    allowed_dimensions: Sequence[int] = ()  # If it is empty, any number up to the width is allowed.
    pools_prompt: bool = True  # Whether the prompt's tokens count in the mean.

    # These describe a classifier. A reranker that is a language model scores the logit of its first answer token
    # minus that of the second, and each is named by its id or its text.
    labels: Sequence[str] = ()
    answer_tokens: Sequence[int | str] = ()
    # A reranker that is set up in vLLM's way may get queries and documents with its template written around them.
    takes_written_pairs: bool = False

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    uses_template: bool = False  # Whether plain text goes through the chat template too.
    template_name: str | None = None
    add_generation_prompt: bool = False

    @property
    def tasks(self) -> frozenset[PoolingTask]:
        tasks: set[PoolingTask] = {self.task}
        if self.task == "embed" or (self.task == "classify" and self.width == 1):
            tasks.add("score")
        if self.task == "embed" and self.is_encoder:
            tasks.add("token_embed")
        return frozenset(tasks)


class _Module(JsonConfig):
    type: str
    path: str = ""


class _Widths(JsonConfig):
    hidden_size: PositiveInt | None = None


class _CrossEncoderSettings(JsonConfig):
    activation_fn: str | None = None


class _HeadConfig(_Widths):
    """The keys of config.json that concern pooling."""

    architectures: OneOrMoreNames | None = None
    text_config: _Widths = msgspec.field(default_factory=_Widths)
    id2label: dict[int, str] = {}
    num_labels: PositiveInt = 2
    problem_type: str | None = None
    classifier_from_token: list[str] = []  # vLLM's way to name the answer tokens, with the negative one first
    matryoshka_dimensions: list[PositiveInt] = []
    sentence_transformers: _CrossEncoderSettings = msgspec.field(default_factory=_CrossEncoderSettings)
    sbert_ce_default_activation_function: str | None = None


class _ModelSettings(_CrossEncoderSettings):
    """config_sentence_transformers.json"""

    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _TemplateSettings(JsonConfig):
    chat_template: str | None = None
    add_generation_prompt: bool = False


class _ProcessingSettings(JsonConfig):
    chat_template: _TemplateSettings = msgspec.field(default_factory=_TemplateSettings)


class _TransformerSettings(JsonConfig):
    """sentence_bert_config.json"""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: _ProcessingSettings = msgspec.field(default_factory=_ProcessingSettings)


class _TokenizerLimit(JsonConfig):
    model_max_length: PositiveFloat | None = None  # It is 1e30 where there is no limit.


class _PoolingSettings(JsonConfig):
    pooling_mode: OneOrMoreNames | None = None
    include_prompt: bool = True


class _DenseSettings(JsonConfig):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: bool = False


class _LogitScoreSettings(JsonConfig):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class _PoolerOverrides(JsonConfig):
    """--pooler-config. Each setting has an older and a newer name in vLLM."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    dimensions: PositiveInt | None = None


def pooling_spec(checkpoint: Checkpoint, options: ModelConfig, is_encoder: bool) -> PoolingSpec | None:
    """Returns None for a model that generates."""
    config = checkpoint.parse(_HeadConfig)
    architecture = "".join(as_list(config.architectures)[:1])
    is_classifier = architecture.endswith(("ForSequenceClassification", "ForTokenClassification"))
    must_pool = is_encoder or is_classifier or architecture.endswith("Model")
    asked_to_pool = options.runner == "pooling" or options.convert in ("embed", "classify")
    if options.runner == "generate" and (must_pool or asked_to_pool):
        cause = f"{checkpoint.name} is {architecture}" if must_pool else f"--convert is {options.convert}"
        raise LoadError(f"--runner is generate, but {cause}, which gives embeddings or scores and no text.")
    modules = [] if options.runner == "generate" else _modules(checkpoint)
    if not (must_pool or asked_to_pool or modules):
        if options.pooler_config:
            raise LoadError(f"--pooler-config needs --runner pooling, since {checkpoint.name} generates text.")
        return None

    if is_classifier or options.convert == "classify" or any(kind == "LogitScore" for kind, _ in modules):
        if options.convert == "embed":
            raise LoadError(f"--convert is embed, but {checkpoint.name} is a classifier.")
        if is_encoder and not is_classifier:
            raise LoadError(f"--convert is classify, but {checkpoint.name} has no classifier.")
        spec = _classifier(checkpoint, config, modules, architecture, is_encoder)
    else:
        spec = _embedder(checkpoint, config, modules, is_encoder)
    spec = _with_overrides(_with_input_settings(spec, checkpoint), options.pooler_config)
    if not is_encoder and [*spec.modes] != ["lasttoken"]:
        modes = " and ".join(spec.modes)
        raise LoadError(f"{checkpoint.name} would pool by {modes}, and a decoder is pooled only by its last token.")
    return spec


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Returns the class and the folder of each step in modules.json. Releases differ in the classes' packages."""
    if not checkpoint.has("modules.json"):
        return []
    file = checkpoint.describe("modules.json")
    try:
        listed = json.loads(checkpoint.text("modules.json"))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not valid JSON ({error}); download it again.") from None
    modules = []
    for module in parse_config(listed, list[_Module], file, "the list of modules"):
        kind = module.type.rpartition(".")[2]
        if kind not in _KNOWN_MODULES or not module.type.startswith("sentence_transformers."):
            raise LoadError(f"{file} calls for {module.type}, and moonlet runs only {', '.join(_KNOWN_MODULES)}.")
        if "/" in module.path or module.path.startswith("."):
            raise LoadError(f"{file} names the folder {module.path!r}, which is not directly inside the model's.")
        modules.append((kind, module.path))
    return modules


def _module_file(checkpoint: Checkpoint, folder: str) -> str:
    name = f"{folder}/config.json"
    if not checkpoint.has(name):
        raise LoadError(f"{checkpoint.name} lacks {name}, which its modules.json calls for.")
    return name


def _embedder(
    checkpoint: Checkpoint, config: _HeadConfig, modules: Sequence[tuple[str, str]], is_encoder: bool
) -> PoolingSpec:
    kinds = [kind for kind, _ in modules]
    in_order = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), "Normalize"]
    if modules and kinds not in (in_order, in_order[:-1]):
        raise LoadError(
            f"{checkpoint.describe('modules.json')} lists {', '.join(kinds)}. An embedding model must have "
            "Transformer and Pooling, and then only Dense and Normalize."
        )

    modes: list[PoolingMode] = ["mean" if is_encoder else "lasttoken"]
    pools_prompt = True
    if modules:
        name = _module_file(checkpoint, modules[1][1])
        settings = checkpoint.parse(_PoolingSettings, name)
        switches = checkpoint.json(name)
        named = as_list(settings.pooling_mode) or [mode for key, mode in _MODE_SWITCHES.items() if switches.get(key)]
        if not named or not set(named) <= set(get_args(PoolingMode)):
            known = ", ".join(get_args(PoolingMode))
            raise LoadError(f"{checkpoint.describe(name)} must name a pooling mode out of {known}.")
        modes = msgspec.convert(named, list[PoolingMode])
        pools_prompt = settings.include_prompt

    width = (config.text_config.hidden_size or config.hidden_size or 0) * len(modes)
    dense = [_dense(checkpoint, folder) for kind, folder in modules if kind == "Dense"]
    for layer in dense:
        if layer.inputs != width:
            raise LoadError(f"{layer.folder} of {checkpoint.name} takes {layer.inputs} values, and would get {width}.")
        width = layer.outputs
    return PoolingSpec(
        task="embed",
        is_encoder=is_encoder,
        modes=modes,
        activation="normalize",
        uses_activation="Normalize" in kinds or not modules,
        width=width,
        dense=dense,
        allowed_dimensions=config.matryoshka_dimensions,
        pools_prompt=pools_prompt,
    )


def _dense(checkpoint: Checkpoint, folder: str) -> DenseSpec:
    name = _module_file(checkpoint, folder)
    settings = checkpoint.parse(_DenseSettings, name)
    if settings.use_residual:
        raise LoadError(f"{checkpoint.describe(name)} has use_residual, which moonlet does not support.")
    activation = _torch_activation(checkpoint, settings.activation_function)
    return DenseSpec(folder, settings.in_features, settings.out_features, settings.bias, activation)


def _classifier(
    checkpoint: Checkpoint, config: _HeadConfig, modules: Sequence[tuple[str, str]], architecture: str, is_encoder: bool
) -> PoolingSpec:
    answer_tokens: list[int | str] = [*reversed(config.classifier_from_token)]
    for kind, folder in modules:
        if kind == "LogitScore":
            score = checkpoint.parse(_LogitScoreSettings, _module_file(checkpoint, folder))
            answer_tokens = [score.true_token_id, *as_list(score.false_token_id)]
    if not answer_tokens and not architecture.endswith("Classification"):
        answer_tokens = ["yes", "no"]
    if len(answer_tokens) > 2:
        raise LoadError(f"classifier_from_token in {checkpoint.describe('config.json')} must have one or two tokens.")

    count = 1 if answer_tokens else len(config.id2label) or config.num_labels
    named_activation = (
        checkpoint.parse(_ModelSettings, "config_sentence_transformers.json").activation_fn
        or config.sentence_transformers.activation_fn
        or config.sbert_ce_default_activation_function
    )
    if named_activation:
        activation = _torch_activation(checkpoint, named_activation)
    else:
        activation = _ACTIVATION_OF_PROBLEM.get(config.problem_type, "sigmoid" if count == 1 else "softmax")
    return PoolingSpec(
        task="token_classify" if architecture.endswith("ForTokenClassification") else "classify",
        is_encoder=is_encoder,
        modes=["cls" if is_encoder else "lasttoken"],
        activation=activation,
        width=count,
        labels=[config.id2label.get(index, f"LABEL_{index}") for index in range(count)],
        answer_tokens=answer_tokens,
        takes_written_pairs=bool(config.classifier_from_token),
    )


def _torch_activation(checkpoint: Checkpoint, class_path: str) -> OutputActivation:
    name = class_path.rpartition(".")[2]
    if name not in _TORCH_ACTIVATIONS:
        raise LoadError(f"{checkpoint.name} calls for {class_path}, and moonlet has {', '.join(_TORCH_ACTIVATIONS)}.")
    return _TORCH_ACTIVATIONS[name]


def _with_input_settings(spec: PoolingSpec, checkpoint: Checkpoint) -> PoolingSpec:
    model = checkpoint.parse(_ModelSettings, "config_sentence_transformers.json")
    transformer = checkpoint.parse(_TransformerSettings, "sentence_bert_config.json")
    template = transformer.processing_kwargs.chat_template
    tokenizer_limit = checkpoint.parse(_TokenizerLimit, "tokenizer_config.json").model_max_length
    return replace(
        spec,
        max_length=transformer.max_seq_length or (int(tokenizer_limit) if tokenizer_limit else None),
        default_dimensions=model.truncate_dim if spec.task == "embed" else None,
        prompts=model.prompts,
        default_prompt=model.prompts.get(model.default_prompt_name or "", ""),
        lower_case=transformer.do_lower_case,
        uses_template="message" in transformer.modality_config,
        template_name=template.chat_template,
        add_generation_prompt=template.add_generation_prompt,
    )


def _with_overrides(spec: PoolingSpec, given: Mapping[str, Any]) -> PoolingSpec:
    unknown = given.keys() - set(_PoolerOverrides.__struct_fields__)
    if unknown:
        known = ", ".join(_PoolerOverrides.__struct_fields__)
        raise LoadError(f"--pooler-config does not support {min(unknown)}; it takes {known}.")
    overrides = parse_config(dict(given), _PoolerOverrides, "--pooler-config")
    pooling_type = overrides.seq_pooling_type or overrides.pooling_type
    if pooling_type:
        if len(spec.modes) > 1:
            raise LoadError("--pooler-config cannot set the pooling type of a model that joins several.")
        spec = replace(spec, modes=[_VLLM_MODES[pooling_type]])
    for switch in overrides.normalize, overrides.use_activation:
        if switch is not None:
            spec = replace(spec, uses_activation=switch)
    if overrides.dimensions:
        if spec.task != "embed" or overrides.dimensions > spec.width:
            raise LoadError("dimensions in --pooler-config must be within the width of an embedding model.")
        spec = replace(spec, default_dimensions=overrides.dimensions)
    return spec
