"""One repository in the Hub client's cache, which other programs share.

blobs/HASH              a file's contents
snapshots/COMMIT/FILE   a link to a blob
refs/REVISION           the commit that a branch or a tag names

moonlet adds an empty file, moonlet-served-v1/REVISION/COMMIT, for each commit that it has served for a revision.
"""

import contextlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from moonlet.weights.files import Files


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    download_dir: str | None = None

    @property
    def folder(self) -> Path:
        root = Path(self.download_dir or constants.HF_HUB_CACHE).expanduser()
        return root / f"models--{self.name.replace('/', '--')}"

    def snapshots(self) -> list["Snapshot"]:
        """Returns what has been downloaded of this revision, complete or not, with its current commit first.

        The commits that were served for this revision before follow, the latest first. They are needed because another
        program, or another GGUF file of the repository, may have moved the ref to a commit that lacks our files.
        """
        current_commit = self._ref.read_text().strip() if self._ref.is_file() else self.revision
        served = sorted(self._served.glob("*"), key=lambda marker: marker.stat().st_mtime_ns, reverse=True)
        folders = {folder.name: folder for folder in self.folder.glob("snapshots/*")}
        commits = dict.fromkeys([current_commit or "", *(marker.name for marker in served)])
        return [Snapshot(self.name, folders[commit]) for commit in commits if commit in folders]

    def has_weights(self) -> bool:
        """Whether any weight file of the commit that the ref names is on disk."""
        try:
            snapshot = Snapshot(self.name, self.folder / "snapshots" / self._ref.read_text().strip())
        except OSError:
            return False
        return any(name.endswith((".safetensors", ".gguf", ".bin")) for name in snapshot.sizes)

    def point_ref_at(self, commit: str) -> None:
        """Makes an offline start find this commit. A cache that is read-only is left as it is."""
        if self.revision == commit:
            return
        with contextlib.suppress(OSError):
            self._served.mkdir(parents=True, exist_ok=True)
            (self._served / commit).touch()
        with contextlib.suppress(OSError):
            if self._ref.is_file() and self._ref.read_text() == commit:
                return
            # Other ranks read the ref at the same time, so it is replaced and never half written.
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            new_ref = self.folder / f"ref.{uuid.uuid4().hex}"
            new_ref.write_text(commit)
            new_ref.replace(self._ref)

    @property
    def _served(self) -> Path:
        return self.folder / "moonlet-served-v1" / quote(self.revision or "main", safe="")

    @property
    def _ref(self) -> Path:
        return self.folder / "refs" / (self.revision or "main")


class Snapshot(Files):
    """The files of one commit that are on disk."""

    @property
    def origin(self) -> str:
        return self.name

    @property
    def commit(self) -> str:
        return self.folder.name
