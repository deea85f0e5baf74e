"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moonlet.errors import LoadError

Config = dict[str, Any]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
)


class Checkpoint:
    """Opening one fetches only the files that describe the model. Others are fetched when they are asked for."""

    def __init__(self, model: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name = model
        self._revision, self._download_dir = revision, download_dir
        self.folder = Path(model).expanduser()
        self._remote = not self.folder.is_dir()
        if self._remote:
            self._download(_DESCRIPTIONS, quietly=True)
        if not self.has("config.json"):
            raise LoadError(f"{model} has no config.json, so it is not a model in the Hugging Face layout.")
        self.config = self.json("config.json")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        if self._remote and not self.has(name):
            self._download([name])
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise LoadError(f"Cannot read {name} of {self.name}: {error}.") from None

    def json(self, name: str) -> Config:
        """The file's contents, or nothing if there is no such file."""
        try:
            contents = json.loads(self.text(name)) if self.has(name) else {}
        except ValueError as error:
            raise LoadError(f"{name} of {self.name} is not valid JSON ({error}); download it again.") from None
        if not isinstance(contents, dict):
            raise LoadError(f"{name} of {self.name} does not hold a JSON object.")
        return contents

    @property
    def lacks_download(self) -> bool:
        return self._remote and not all(map(self.has, self._shard_names()))

    def shards(self) -> list[Path]:
        names = self._shard_names()
        if self.lacks_download:
            self._download(names)
        if missing := [name for name in names if not self.has(name)]:
            raise LoadError(f"{self.name} lacks {missing[0]}; moonlet needs all the weights, as safetensors.")
        return [self.folder / name for name in names]

    def _shard_names(self) -> list[str]:
        return sorted(set(self.json(_INDEX).get("weight_map", {}).values())) or [_SINGLE]

    def _download(self, names: Iterable[str], quietly: bool = False) -> None:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Hidden(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        # Later downloads name the commit of the first, so that all files come from one version.
        try:
            folder = snapshot_download(
                self.name,
                revision=self._revision,
                cache_dir=self._download_dir,
                allow_patterns=list(names),
                tqdm_class=Hidden if quietly else None,
            )
        except errors.GatedRepoError:
            raise LoadError(f"{self.name} is gated: accept its terms on huggingface.co, then set HF_TOKEN.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub; if it is private, set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise LoadError(f"{self.name} has no revision {self._revision}.") from None
        except Exception as error:  # the Hub client passes on its HTTP library's errors as they are
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise LoadError(f"Cannot download {self.name} ({cause}); check the name and the network.") from None
        self.folder = Path(folder)
        self._revision = self.folder.name
