"""A GGUF checkpoint, which looks to the model families like the original one in Hugging Face's layout."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.files import Files
from moonlet.weights.gguf.decoders import GgufDecoder, decoder_of
from moonlet.weights.gguf.header import Header, read_header
from moonlet.weights.gguf.mmproj import GgufModel, why_not_compatible, with_encoders
from moonlet.weights.gguf.mtp import has_mtp_head, is_mtp_head_of, with_mtp_head
from moonlet.weights.gguf.pooling import VirtualFiles, pooling_model_of
from moonlet.weights.gguf.source import GgufSource
from moonlet.weights.gguf.variants import choose_variant, mmprojs, mtp_heads, shards_of
from moonlet.weights.gguf.vocabulary import GgufVocabulary
from moonlet.weights.source import Source


class _MmprojFile(NamedTuple):
    files: Files
    name: str
    header: Header


class GgufCheckpoint(Checkpoint):
    """Opening one reads the headers of all its files, so a fault in any of them shows before a download."""

    quantization = "gguf"

    def __init__(self, files: Files, variant: str | None = None, mmproj: str | None = None) -> None:
        """`variant` is a file's name or a type such as Q4_K_M. `mmproj` is a path, or a name among the files."""
        super().__init__(files)
        self._shards = shards_of(choose_variant(files.sizes, variant, files.name))
        self._mmproj: _MmprojFile | None = None
        self._mtp_files: list[str] = []
        self._template = ""  # These two are set for a model that generates.
        self._decoder_config: Config = {}
        header = self._read_shard_headers()
        try:
            pooling = pooling_model_of(header, self.name)
            if pooling and mmproj:
                raise LoadError(f"--mmproj cannot be used with {self.name}, which embeds or scores only text.")
            self._model, own_files = pooling or self._open_generator(header, mmproj)
        except KeyError as error:
            raise LoadError(f"{self.name} lacks {error}.") from None
        except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:  # any key may hold any value
            raise LoadError(f"The metadata of {self.name} do not describe a model ({error}).") from None
        self.config = self._model.config
        self._virtual_files = own_files | {
            "config.json": lambda: json.dumps(self.config),
            "processor_config.json": lambda: json.dumps(self._model.processor),
        }

    @property
    def weight_files(self) -> list[str]:
        if self._mmproj and self._mmproj.files is self.files:
            return [*self._shards, *self._mtp_files, self._mmproj.name]
        return [*self._shards, *self._mtp_files]

    @property
    def origin(self) -> str:
        return f"{self.files.origin}:{self._shards[0]}"

    @property
    def lacks(self) -> str:
        """The chat template shows which inputs the original model takes."""
        lacks = []
        if "image" in self._template and not self._mmproj:
            lacks.append("has no mmproj file that fits it, so it takes only text (put one beside it, or give --mmproj)")
        if "<|audio_pad|>" in self._template:
            lacks.append("cannot speak, as GGUF files hold no talker")
        return f"This GGUF model {', and '.join(lacks)}." if lacks else ""

    def shards(self) -> list[Path]:
        paths = super().shards()
        if self._mmproj and self._mmproj.files is not self.files:
            paths += self._mmproj.files.fetch([self._mmproj.name])
        return paths

    def source(self) -> Source:
        return GgufSource(self._model.tensors, self._decoder_config)

    def dummy(self, seed: int, device: torch.device) -> Source:
        raise LoadError(f"--load-format dummy does not work with GGUF files such as {self.name}; name the original.")

    def _has_own(self, name: str) -> bool:
        return name in self._virtual_files

    def _read_own(self, name: str) -> bytes:
        if name not in self._virtual_files:
            raise LoadError(f"{self.name} has nothing that stands for {name}.")
        return self._virtual_files[name]().encode()

    def _read_shard_headers(self) -> Header:
        """Returns the first shard's metadata with the tensors of all."""
        for shard in self._shards:
            if not self.files.has(shard):
                raise LoadError(f"{self.name} lacks the shard {shard}.")
        with ThreadPoolExecutor(8) as pool:  # the headers may come from the Hub
            headers = list(pool.map(lambda shard: _read_header(self.files, shard), self._shards))
        metadata = headers[0].metadata
        records = {name: record for header in headers for name, record in header.records.items()}
        expected = metadata.get("split.tensors.count", len(records))
        if len(records) != expected:
            raise LoadError(
                f"{self.name} has {len(records)} of {expected} tensors; it needs all its shards, under their own names."
            )
        if metadata.get("general.architecture") == "clip":
            raise LoadError(f"{self.name} holds only encoders; serve the model's own file, with this one as --mmproj.")
        return Header(metadata, records)

    def _open_generator(self, header: Header, mmproj: str | None) -> tuple[GgufModel, VirtualFiles]:
        decoder = decoder_of(self._with_separate_mtp_head(header), self.name)
        vocabulary = GgufVocabulary(header, self.name)
        self._template = vocabulary.template
        self._decoder_config = decoder.config
        if mmproj:
            self._mmproj = self._open_named_mmproj(mmproj, decoder, vocabulary)
        else:
            self._mmproj = self._find_mmproj(decoder, vocabulary)
        if self._mmproj:
            return with_encoders(decoder, self._mmproj.header), vocabulary.files
        return GgufModel(decoder.config, decoder.tensors()), vocabulary.files

    def _with_separate_mtp_head(self, model: Header) -> Header:
        """A folder may hold the heads of many models, so each is checked."""
        for name in mtp_heads(self.files.sizes, self._shards[0]):
            head = _read_header(self.files, name)
            if is_mtp_head_of(model, head) and not has_mtp_head(model):
                self._mtp_files = [name]
                return with_mtp_head(model, head)
        return model

    def _open_named_mmproj(self, mmproj: str, decoder: GgufDecoder, vocabulary: GgufVocabulary) -> _MmprojFile:
        path = Path(mmproj).expanduser()
        if path.is_file():
            files, name = Files(mmproj, path.parent), path.name
        elif self.files.has(mmproj):
            files, name = self.files, mmproj
        else:
            raise LoadError(f"--mmproj {mmproj} is neither a file nor one of those of {self.name}.")
        header = _read_header(files, name)
        if reason := why_not_compatible(decoder, vocabulary, header):
            raise LoadError(f"{mmproj} does not fit {self.name}: {reason}.")
        return _MmprojFile(files, name, header)

    def _find_mmproj(self, decoder: GgufDecoder, vocabulary: GgufVocabulary) -> _MmprojFile | None:
        """A folder may hold the mmproj files of many models, so each is checked."""
        # A text model's sizes may fit another model's encoder, as Moonlight's fit Kimi-VL's. Its template tells.
        if vocabulary.template and "image" not in vocabulary.template:
            return None
        for name in mmprojs(self.files.sizes, self._shards[0]):
            header = _read_header(self.files, name)
            if not why_not_compatible(decoder, vocabulary, header):
                return _MmprojFile(self.files, name, header)
        return None


def _read_header(files: Files, name: str) -> Header:
    with files.open(name) as file:
        return read_header(file, files.folder / name, files.sizes[name])
