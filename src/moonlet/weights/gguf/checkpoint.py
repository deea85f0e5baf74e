"""A GGUF copy of a model, which looks to the families like the maker's checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import Files
from moonlet.weights.gguf.decoders import decoder_of
from moonlet.weights.gguf.header import Header, read_header
from moonlet.weights.gguf.source import GgufSource
from moonlet.weights.gguf.towers import Model, misfit, with_towers
from moonlet.weights.gguf.variants import choose_variant, mmprojs, shards_of
from moonlet.weights.gguf.vocabulary import Vocabulary
from moonlet.weights.source import Source


class GgufCheckpoint(Checkpoint):
    """Opening one reads the headers of all its files, so a fault in any of them shows before a download."""

    quantization = "gguf"

    def __init__(self, files: Files, choice: str | None = None, mmproj: str | None = None) -> None:
        """`choice` is a file's name or a copy's type. `mmproj` is a path, or a name among the files."""
        super().__init__(files)
        self._shards = shards_of(choose_variant(files.sizes, choice, files.name))
        self._mmproj: tuple[Files, str] | None = None
        header = self._joined_header()
        try:
            self._decoder, self._vocabulary = decoder_of(header, self.name), Vocabulary(header, self.name)
            towers = self._named_towers(mmproj) if mmproj else self._towers_beside()
            decoder = self._decoder
            self._model = with_towers(decoder, towers) if towers else Model(decoder.config, decoder.tensors())
        except KeyError as error:
            raise LoadError(f"{self.name} lacks {error}.") from None
        except (TypeError, ValueError, ZeroDivisionError) as error:  # any key may hold a value of any type
            raise LoadError(f"The metadata of {self.name} do not describe a model ({error}).") from None
        self.config = self._model.config
        self._texts = self._vocabulary.files | {
            "config.json": lambda: json.dumps(self.config),
            "processor_config.json": lambda: json.dumps(self._model.processor),
        }

    @property
    def weight_files(self) -> list[str]:
        return self._shards + ([self._mmproj[1]] if self._mmproj and self._mmproj[0] is self.files else [])

    @property
    def origin(self) -> str:
        return f"{self.files.origin}:{self._shards[0]}"

    @property
    def lacks(self) -> str:
        """The template tells what the maker's model takes."""
        template, lacks = self._vocabulary.template, []
        if "image" in template and not self._mmproj:
            lacks.append("has no mmproj file that fits it, so it takes only text (put one beside it, or give --mmproj)")
        if "<|audio_pad|>" in template:
            lacks.append("cannot speak, as GGUF files hold no talker")
        return f"This copy {', and '.join(lacks)}." if lacks else ""

    def shards(self) -> list[Path]:
        paths = super().shards()
        if self._mmproj and self._mmproj[0] is not self.files:
            paths += self._mmproj[0].fetch([self._mmproj[1]])
        return paths

    def _has_own(self, name: str) -> bool:
        return name in self._texts

    def _read_own(self, name: str) -> bytes:
        if name not in self._texts:
            raise LoadError(f"{self.name} has nothing that stands for {name}.")
        return self._texts[name]().encode()

    def source(self) -> Source:
        return GgufSource(self._model.tensors, self._decoder.config)

    def dummy(self, seed: int, device: torch.device) -> Source:
        raise LoadError(f"--load-format dummy does not work with a GGUF copy, as {self.name} is; use the maker's.")

    def _joined_header(self) -> Header:
        if missing := [shard for shard in self._shards if not self.files.has(shard)]:
            raise LoadError(f"{self.name} lacks the shard {missing[0]}.")
        with ThreadPoolExecutor(8) as pool:  # they may come from the Hub
            first, *rest = pool.map(lambda shard: _header(self.files, shard), self._shards)
        records = {name: record for header in (first, *rest) for name, record in header.records.items()}
        if (count := first.metadata.get("split.tensors.count", len(records))) != len(records):
            raise LoadError(
                f"{self.name} has {len(records)} of {count} tensors; it needs all its shards, under their own names."
            )
        if first.metadata.get("general.architecture") == "clip":
            raise LoadError(f"{self.name} holds only towers; serve the model's own file, with this one as --mmproj.")
        return Header(first.metadata, records)

    def _named_towers(self, mmproj: str) -> Header:
        path = Path(mmproj).expanduser()
        if not (path.is_file() or self.files.has(mmproj)):
            raise LoadError(f"--mmproj {mmproj} is neither a file nor one of those of {self.name}.")
        self._mmproj = (Files(mmproj, path.parent), path.name) if path.is_file() else (self.files, mmproj)
        if fault := misfit(self._decoder, self._vocabulary, header := _header(*self._mmproj)):
            raise LoadError(f"{mmproj} does not fit {self.name}: {fault}.")
        return header

    def _towers_beside(self) -> Header | None:
        """A folder may hold those of many models. Moonlight would fit Kimi-VL's, but for its template."""
        if self._vocabulary.template and "image" not in self._vocabulary.template:
            return None
        for name in mmprojs(self.files.sizes, self._shards[0]):
            if not misfit(self._decoder, self._vocabulary, header := _header(self.files, name)):
                self._mmproj = self.files, name
                return header
        return None


def _header(files: Files, name: str) -> Header:
    with files.open(name) as file:
        return read_header(file, files.folder / name, files.sizes[name])
