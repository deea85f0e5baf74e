"""What --speculative-config asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moonlet.errors import LoadError

MAX_DRAFT_TOKENS = 63

_METHODS = {"ngram": "ngram", "[ngram]": "ngram", "ngram_gpu": "ngram", "suffix": "ngram", "eagle3": "eagle3"}
_KEYS = {"method", "model", "revision", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}


@dataclass(frozen=True)
class Speculation:
    method: str  # ngram or eagle3
    tokens: int  # the most in a draft
    lookup: tuple[int, int] = (2, 16)  # an n-gram has at least and at most so many tokens
    model: str = ""
    revision: str | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any] | None, gpu: bool) -> "Speculation | None":
        """With no config a CPU drafts n-grams. A GPU would have to give up overlapping its steps for them."""
        if config is None:
            return None if gpu else cls("ngram", 15)
        if (method := _METHODS.get(_asked(config))) is None:
            return None
        if method == "eagle3" and not (config.get("model") and isinstance(config["model"], str)):
            raise LoadError('--speculative-config needs the "model" of an EAGLE-3 draft.')
        tokens = _count(config, "num_speculative_tokens", 3 if method == "eagle3" else 15, MAX_DRAFT_TOKENS)
        most = _count(config, "prompt_lookup_max", max(16, _count(config, "prompt_lookup_min", 1, 1024)), 1024)
        lookup = _count(config, "prompt_lookup_min", min(2, most), most), most
        return cls(method, tokens, lookup, config["model"] if method == "eagle3" else "", config.get("revision"))


def idle_parts(config: Mapping[str, Any] | None) -> list[str]:
    """Drafts change no answer, so a launch line with one that moonlet lacks still starts."""
    if config is None or (method := _asked(config)) == "none":
        return []
    if method not in _METHODS:
        return [f"--speculative-config has no effect: moonlet drafts with ngram and eagle3, not with {method}."]
    idle = sorted(config.keys() - _KEYS)
    return [f"These keys of --speculative-config have no effect: {', '.join(idle)}."] if idle else []


def _asked(config: Mapping[str, Any]) -> str:
    """As in vLLM, the method may follow from the model."""
    model = str(config.get("model") or "ngram")
    is_eagle = "eagle3" in model.lower() or Path(model).expanduser().is_dir()
    return str(config.get("method") or (model if model in _METHODS else "eagle3" if is_eagle else "draft_model"))


def _count(config: Mapping[str, Any], key: str, default: int, most: int) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 1 <= value <= most:
        raise LoadError(f"{key} of --speculative-config must be a whole number from 1 to {most}, not {value!r}.")
    return value
