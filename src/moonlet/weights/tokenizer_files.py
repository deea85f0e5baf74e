"""The files that --tokenizer puts in place of a checkpoint's own."""

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tiktoken.model")
_NAMES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


class TokenizerFiles:
    """These replace all of the model's tokenizer files, so that two tokenizers are never mixed."""

    def __init__(self, files: Files) -> None:
        if not any(map(files.has, _VOCABULARIES)):
            raise LoadError(f"{files.name} has no tokenizer: it lacks tokenizer.json.")
        files.fetch([name for name in _NAMES if files.has(name)], quietly=True)
        self.files = files

    def replaces(self, name: str) -> bool:
        return name in _NAMES
