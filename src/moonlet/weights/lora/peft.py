"""Reads a LoRA adapter as PEFT saves it. It uses NumPy and not torch, since it runs beside the engine's thread."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from moonlet.common.errors import LoadError
from moonlet.weights.config_schema import JsonConfig, PositiveInt, parse_config
from moonlet.weights.files import Files
from moonlet.weights.lora.factors import Factors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# PEFT wraps a module once for each of its parameters that it targets, and the inner wrappers are its `base_layer`.
_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)"
    r"\.lora_(?P<embedding>embedding_)?A(?:\.default)?(?:\.weight)?"
)
_STACKED_PARAMETERS = ("gate_up_proj", "down_proj")  # in the order in which they are wrapped
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}

# These options change what an adapter computes, and some of them leave no tensor of their own in its file.
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
}
_TRAINING_ONLY = ("use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class PeftConfig(JsonConfig):
    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] | None = None

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = int(_by_pattern(self.rank_pattern, name, self.r))
        alpha = _by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class PeftAdapter(NamedTuple):
    config: PeftConfig
    factors: dict[str, Factors]  # by the name of the weight that each updates
    others: dict[str, NDArray[np.float32]]  # the file's other tensors
    digest: str  # of the updates, so it does not depend on where the adapter lies or what it is called


def is_adapter(files: Files) -> bool:
    return files.has(CONFIG_FILE) and not files.has("config.json")


def read_config(files: Files) -> PeftConfig:
    if not files.has(CONFIG_FILE):
        raise LoadError(f"{files.name} has no {CONFIG_FILE}, so it is not an adapter that PEFT has saved.")
    described = f"{CONFIG_FILE} of {files.name}"
    try:
        contents = json.loads(files.read(CONFIG_FILE))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{described} is not valid JSON ({error}).") from None
    if not isinstance(contents, dict):
        raise LoadError(f"{described} does not hold a JSON object.")
    config = parse_config({key: value for key, value in contents.items() if value is not None}, PeftConfig, described)
    if config.peft_type != "LORA":
        raise LoadError(f"{files.name} has the peft_type {config.peft_type[:40]}, and only LORA is supported.")
    _refuse_variants(contents, files.name)
    return config


def read_adapter(files: Files) -> PeftAdapter:
    config = read_config(files)
    tensors = _read_tensors(files)
    matches = list(filter(None, map(_FACTOR.fullmatch, sorted(tensors))))
    wrapped_twice = {match["module"] for match in matches if match["wrappers"]}
    factors: dict[str, Factors] = {}
    for match in matches:
        b_name = re.sub(r"(\.lora_(?:embedding_)?)A", r"\1B", match[0])
        if b_name not in tensors:
            raise LoadError(f"{files.name} has {match[0]}, but not {b_name}.")
        weight = _weight_name(match, match["module"] in wrapped_twice, config)
        if weight in factors:
            raise LoadError(f"{files.name} has both {factors[weight].saved_name} and {match[0]} for one weight.")
        factors[weight] = _factors(match, weight, tensors.pop(match[0]), tensors.pop(b_name), config)
    if not factors:
        raise LoadError(f"{WEIGHTS_FILE} of {files.name} holds no LoRA matrices.")
    return PeftAdapter(config, factors, tensors, _digest(factors))


def _refuse_variants(contents: Mapping[str, Any], name: str) -> None:
    initialization = contents.get("init_lora_weights", True)
    if initialization not in _PLAIN_INITIALIZATIONS:
        raise LoadError(
            f"{name} has init_lora_weights={initialization!r}, which changes the base model's weights. Save it with "
            "PEFT's path_initial_model_for_weight_conversion, or merge it into its base."
        )
    for key, value in contents.items():
        is_variant = key in _VARIANTS or key.startswith("use_") or key.endswith("_config")
        if value and is_variant and key not in _TRAINING_ONLY:
            variant = _VARIANTS.get(key, "a variant of LoRA")
            raise LoadError(f"{name} uses {variant} ({key}), which is not supported; merge it into its base.")


def _read_tensors(files: Files) -> dict[str, NDArray[np.float32]]:
    """The file is read whole, so a trainer that writes it again later changes nothing."""
    if not files.has(WEIGHTS_FILE) and files.has("adapter_model.bin"):
        raise LoadError(f"{files.name} has pickled weights, which moonlet does not read; save them as safetensors.")
    try:
        saved = safetensors.deserialize(files.read(WEIGHTS_FILE))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        raise LoadError(f"{WEIGHTS_FILE} of {files.name} is cut off or is not a safetensors file.") from None
    tensors = {}
    while saved:
        name, fields = saved.pop()
        if fields["dtype"] == "BF16":  # It is the upper half of a float32.
            values = (np.frombuffer(fields["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif fields["dtype"] in _FLOAT_TYPES:
            values = np.frombuffer(fields["data"], _FLOAT_TYPES[fields["dtype"]]).astype(np.float32)
        else:
            raise LoadError(f"{name} of {files.name} is stored as {fields['dtype']}, and an adapter must hold floats.")
        if not np.isfinite(values).all():
            raise LoadError(f"{name} of {files.name} holds numbers that are not finite.")
        tensors[name] = values.reshape(fields["shape"])
    return tensors


def _weight_name(match: re.Match[str], wrapped_twice: bool, config: PeftConfig) -> str:
    module = match["module"]
    if not module.endswith(".experts"):
        return f"{module}.weight"
    stacks = [f"{module}.{parameter}" for parameter in _STACKED_PARAMETERS]
    if wrapped_twice:
        return stacks[0 if match["wrappers"] else 1]
    targeted = list(filter(config.targets, stacks))
    if len(targeted) != 1:
        raise LoadError(f"The target_parameters in {CONFIG_FILE} do not say which weight {match[0]} is for.")
    return targeted[0]


def _factors(match: re.Match[str], weight: str, a: NDArray[Any], b: NDArray[Any], config: PeftConfig) -> Factors:
    is_parameter = config.targets(weight) or match["module"].endswith(".experts")
    rank, scale = config.rank_and_scale(weight if is_parameter else match["module"])
    if a.ndim != 2 or b.ndim != 2:
        raise LoadError(f"{match[0]} has no place in the model: it is not the factor of a matrix.")
    count = len(a) // rank if is_parameter else 1
    if len(a) != count * rank or b.shape[1] != len(a):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise LoadError(f"{match[0]} and its B have the shapes {shapes}, but {CONFIG_FILE} gives them rank {rank}.")
    if not math.isfinite(scale):
        raise LoadError(f"{CONFIG_FILE} gives {match[0]} an alpha that is not finite.")
    if count > 1:
        # An expert has consecutive rows of A, but every `count`th column of B.
        a = a.reshape(count, rank, -1)
        b = np.ascontiguousarray(b.reshape(-1, rank, count).transpose(2, 0, 1))
    return Factors(match[0], a, b, scale, looks_up=bool(match["embedding"]))


def _by_pattern(patterns: Mapping[str, float], name: str, default: float) -> float:
    """The first pattern that matches the name's last words counts."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        except re.error as error:
            raise LoadError(f"The pattern {pattern[:80]!r} in {CONFIG_FILE} is not valid ({error}).") from None
    return default


def _digest(factors: Mapping[str, Factors]) -> str:
    digest = hashlib.sha256()
    for name, each in factors.items():
        digest.update(ascii((name, each.a.shape, each.b.shape, each.scale)).encode())
        digest.update(each.a.data)
        digest.update(each.b.data)
    return digest.hexdigest()
