"""What --speculative-config asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.config.options import Options

MAX_DRAFT_TOKENS = 63

_METHODS = {
    "ngram": "ngram",
    "[ngram]": "ngram",
    "ngram_gpu": "ngram",
    "suffix": "ngram",
    "eagle3": "eagle3",
    "mtp": "mtp",
}
_KEYS = {"method", "model", "revision", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}
_MTP_KEYS = {"method", "num_speculative_tokens"}
_MAX_NGRAM = 1024
_NGRAM_TOKENS = 15
_MODEL_TOKENS = 3


@dataclass(frozen=True)
class Speculation:
    """The drafting method that is in effect."""

    method: str  # ngram, eagle3 or mtp
    tokens: int  # the most tokens in a draft
    lookup: tuple[int, int] = (2, 16)  # the shortest and the longest n-gram
    model: str = ""
    revision: str | None = None
    model_tokens: int | None = None  # If set, the model drafts only this many, and n-grams compete with it.


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig(Options):
    speculative_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.speculative_config, Mapping | None):
            raise LoadError('--speculative-config must be a mapping, such as {"method": "none"}.')
        self.speculation(gpu=False)  # raises for a wrong value

    @property
    def asks_for_mtp(self) -> bool:
        return self.speculative_config is not None and _requested_method(self.speculative_config) == "mtp"

    def wants_mtp_head(self, random_weights: bool) -> bool:
        """A random head drafts nothing that is accepted, so it has to be asked for."""
        return self.asks_for_mtp or (self.speculative_config is None and not random_weights)

    def speculation(self, gpu: bool, has_mtp_head: bool = False) -> Speculation | None:
        """Without the flag, a checkpoint's own head drafts, and on a CPU so do n-grams."""
        config = self.speculative_config
        if config is None:
            return _default(gpu, has_mtp_head)
        method = _METHODS.get(_requested_method(config))
        if method is None:
            return None
        if method == "mtp":
            tokens = _count(config, "num_speculative_tokens", _MODEL_TOKENS, MAX_DRAFT_TOKENS)
            return Speculation(method, tokens) if has_mtp_head else _default(gpu, has_mtp_head)
        if method == "eagle3":
            if not config.get("model") or not isinstance(config["model"], str):
                raise LoadError('--speculative-config needs the "model" of an EAGLE-3 draft.')
            tokens = _count(config, "num_speculative_tokens", _MODEL_TOKENS, MAX_DRAFT_TOKENS)
            return Speculation(method, tokens, model=config["model"], revision=config.get("revision"))
        tokens = _count(config, "num_speculative_tokens", _NGRAM_TOKENS, MAX_DRAFT_TOKENS)
        default_longest = max(16, _count(config, "prompt_lookup_min", 1, _MAX_NGRAM))
        longest = _count(config, "prompt_lookup_max", default_longest, _MAX_NGRAM)
        shortest = _count(config, "prompt_lookup_min", min(2, longest), longest)
        return Speculation(method, tokens, (shortest, longest))

    def notices(self) -> list[str]:
        """Drafts change no answer, so a method or a key that moonlet lacks gets a notice and not an error."""
        config = self.speculative_config
        if config is None:
            return []
        method = _requested_method(config)
        if method == "none":
            return []
        if method not in _METHODS:
            return [f"--speculative-config has no effect: moonlet has ngram, eagle3 and mtp, but not {method}."]
        unknown = sorted(config.keys() - (_MTP_KEYS if method == "mtp" else _KEYS))
        return [f"These keys of --speculative-config have no effect: {', '.join(unknown)}."] if unknown else []


def _default(gpu: bool, has_mtp_head: bool) -> Speculation | None:
    if gpu:
        return Speculation("mtp", _MODEL_TOKENS) if has_mtp_head else None
    if has_mtp_head:
        return Speculation("mtp", _NGRAM_TOKENS, model_tokens=_MODEL_TOKENS)
    return Speculation("ngram", _NGRAM_TOKENS)


def _requested_method(config: Mapping[str, Any]) -> str:
    """As in vLLM, the method may follow from the model, and MTP also has a name for each family."""
    if config.get("method"):
        method = str(config["method"])
        return "mtp" if method.endswith("_mtp") else method
    model = str(config.get("model") or "ngram")
    if model in _METHODS:
        return model
    is_eagle = "eagle3" in model.lower() or Path(model).expanduser().is_dir()
    return "eagle3" if is_eagle else "draft_model"


def _count(config: Mapping[str, Any], key: str, default: int, maximum: int) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 1 <= value <= maximum:
        raise LoadError(f"{key} of --speculative-config must be a whole number from 1 to {maximum}, not {value!r}.")
    return value
