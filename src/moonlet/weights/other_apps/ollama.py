"""The models that Ollama has downloaded. They are read in place, and nothing in its folder is ever written.

manifests-v2/HOST/NAMESPACE/MODEL/TAG   a manifest, which lists the model's layers by type and digest
manifests/HOST/NAMESPACE/MODEL/TAG      the same, from earlier releases
blobs/sha256-DIGEST                     a layer: a GGUF file, a system message, parameters, or another manifest
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from moonlet.common.errors import LoadError

_PUBLIC_HOSTS = ("ollama.com", "registry.ollama.ai")
_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # where the Linux installer's service keeps them
_LAYER_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-][0-9a-fA-F]{64}")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    # A manifest may instead list one for each of Ollama's runners, either in full or by the digest of its blob.
    manifests: "list[_Manifest] | None" = None
    runner: str = ""
    digest: str = ""


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as `ollama list` shows it
    blobs: Path
    manifest: Path

    @property
    def weights(self) -> Path:
        if self._layer("adapter"):
            raise LoadError(f"Ollama's {self.name} has an ADAPTER, which moonlet does not read from there.")
        weights = self._layer("model")
        if weights is None:
            raise LoadError(f"Ollama has no GGUF file of {self.name} on this disk; it may be a cloud or an MLX model.")
        return weights

    @property
    def projector(self) -> Path | None:
        """The mmproj file."""
        return self._layer("projector")

    @property
    def system(self) -> str:
        """The Modelfile's SYSTEM."""
        path = self._layer("system")
        return self._read(path).decode(errors="replace") if path else ""

    @property
    def parameters(self) -> dict[str, Any]:
        """The Modelfile's PARAMETER lines, under the names of a request's `options`."""
        path = self._layer("params")
        return self._decode(path, dict[str, Any]) if path else {}

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The Modelfile's MESSAGE lines."""
        path = self._layer("messages")
        return self._decode(path, list[dict[str, Any]]) if path else []

    def _layer(self, kind: str) -> Path | None:
        digests = [layer.digest for layer in self._layers if layer.media_type == _LAYER_TYPE + kind]
        if not digests:
            return None
        path = self._blob(digests[0])
        if not path.is_file():
            raise LoadError(f"Ollama's {self.name} lacks the file {path.name}; run `ollama pull {self.name}` again.")
        return path

    @cached_property
    def _layers(self) -> list[_Layer]:
        manifest = self._decode(self.manifest, _Manifest)
        # The files for llama.cpp's runner have the tensor names that moonlet reads, so they come first.
        for child in sorted(manifest.manifests or [], key=lambda each: each.runner != "llamacpp"):
            if child.digest and not child.layers and self._blob(child.digest).is_file():
                child = self._decode(self._blob(child.digest), _Manifest)
            if any(layer.media_type == _LAYER_TYPE + "model" for layer in child.layers or []):
                return child.layers or []
        return manifest.layers or []

    def _blob(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise LoadError(f"The manifest of Ollama's {self.name} is damaged: {digest[:80]!r} is not a digest.")
        return self.blobs / digest.replace(":", "-")

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise LoadError(f"Cannot read {path}, of Ollama's {self.name}: {error.strerror}.") from None

    def _decode(self, path: Path, kind: Any) -> Any:
        try:
            return msgspec.json.decode(self._read(path), type=kind)
        except msgspec.DecodeError as error:
            raise LoadError(f"{path}, of Ollama's {self.name}, is damaged: {error}.") from None


def ollama_models() -> list[OllamaModel]:
    """Where a name has several manifests, the one that Ollama would read wins."""
    found: dict[str, OllamaModel] = {}
    for folder in _folders():
        for tree in "manifests-v2", "manifests":
            for manifest in _manifests(folder / tree):
                host, namespace, model, tag = manifest.parts[-4:]
                name = _short_name(f"{unquote(host)}/{namespace}/{model}:{tag}")
                found.setdefault(name.lower(), OllamaModel(name, folder / "blobs", manifest))
    return list(found.values())


def find_ollama_model(name: str) -> OllamaModel | None:
    """As in Ollama, case does not matter, and the default tag is `latest`."""
    wanted = _short_name(name.lower())
    if ":" not in wanted.rpartition("/")[2]:
        wanted += ":latest"
    return next((model for model in ollama_models() if model.name.lower() == wanted), None)


def without_ollama_affixes(name: str) -> str:
    """Ollama's users write a host before the name of a model on the Hub, and ":latest" after a name with no tag."""
    return name.removeprefix("hf.co/").removeprefix("huggingface.co/").removesuffix(":latest")


def _folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _SERVICE_FOLDER]


def _manifests(tree: Path) -> Iterator[Path]:
    with suppress(OSError):  # the service's folder may be closed to this user
        for path in sorted(tree.glob("*/*/*/*")):
            if path.is_file() and not path.name.startswith("."):
                yield path


def _short_name(name: str) -> str:
    for host in _PUBLIC_HOSTS:
        name = name.removeprefix(f"{host}/")
    return name.removeprefix("library/")
