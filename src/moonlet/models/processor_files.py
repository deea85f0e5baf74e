"""Where a checkpoint keeps its tokenizer's and processor's settings.

Versions of `transformers` save them in different files, and merge tools leave old files beside new ones. Of two files
that say the same thing, the one in the newer layout counts, as it does there.
"""

from typing import Any, Literal

from moonlet.common.errors import LoadError
from moonlet.inputs.chat.tokenizer import AddedTokens
from moonlet.weights.checkpoint import Checkpoint, Config

Part = Literal["image_processor", "video_processor", "feature_extractor"]


def processor_config(checkpoint: Checkpoint, part: Part = "image_processor") -> Config:
    """Without the keys that are null, which is how unset ones are saved."""
    config = (
        checkpoint.json("processor_config.json").get(part)
        or (part == "video_processor" and checkpoint.json("video_preprocessor_config.json"))
        or checkpoint.json("preprocessor_config.json")
    )
    return {key: value for key, value in config.items() if value is not None}


def chat_template(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    files = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
    source = next(filter(None, (checkpoint.json(name).get("chat_template") for name in files)), None)
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    return source.get("default") if isinstance(source, dict) else source


def token_names(checkpoint: Checkpoint) -> dict[str, str]:
    """`eos_token` and its like, which templates use as variables."""
    named = ((key, _content(value)) for key, value in _tokenizer_config(checkpoint).items() if key.endswith("_token"))
    return {key: name for key, name in named if isinstance(name, str)}


def added_tokens(checkpoint: Checkpoint, saved: Config | None = None) -> AddedTokens:
    """`saved` is what tokenizer.json holds."""
    config = _tokenizer_config(checkpoint)
    lists = (config.get(key) or () for key in ("additional_special_tokens", "extra_special_tokens"))
    special = {*token_names(checkpoint).values(), *(_content(token) for tokens in lists for token in tokens)}
    try:
        plain = checkpoint.json("added_tokens.json").items()
        return {
            **{int(id): {"content": name, "special": name in special} for name, id in plain},
            **{int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()},
            **{entry["id"]: entry for entry in (saved or {}).get("added_tokens", ())},
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise LoadError(
            f"The added tokens of {checkpoint.name} cannot be read; download its tokenizer again."
        ) from None


def _tokenizer_config(checkpoint: Checkpoint) -> Config:
    given = {key: value for key, value in checkpoint.json("tokenizer_config.json").items() if value is not None}
    return checkpoint.json("special_tokens_map.json") | given


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
