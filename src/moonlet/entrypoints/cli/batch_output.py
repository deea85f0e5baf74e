"""Where the results of `moonlet run-batch` go.

Results are written in the order of the requests, so the output alone says how far a run has come. Nothing that an
output holds is removed before there is a result to put in its place.
"""

import codecs
import fcntl
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.batch_ids import ID_PREFIX, ResultIds
from moonlet.entrypoints.cli.batch_input import BatchLine, is_url, transfer_failure
from moonlet.entrypoints.cli.commands import BatchOptions

_BEFORE_ID = b'{"id":"'
_OPENING = _BEFORE_ID + ID_PREFIX.encode()
_WHOLE_ID = re.compile(rb'\{"id":"(batch_req_\w+)","')


def result_line(result_id: str, custom_id: object, response: httpx.Response | None, error: object) -> bytes:
    """The response's body is already JSON, and is copied as it is."""
    response_json = b"null"
    if response is not None:
        fields = (response.status_code, result_id.encode(), response.content)
        response_json = b'{"status_code":%d,"request_id":"%b","body":%b}' % fields
    parts = (result_id.encode(), json.dumps(custom_id).encode(), response_json, json.dumps(error).encode())
    return b'{"id":"%b","custom_id":%b,"response":%b,"error":%b}\n' % parts


def has_failed(result: bytes) -> bool:
    return not result.rstrip().endswith(b'"error":null}')


class BatchOutput:
    """Standard output or a pipe. The subclasses write to a file and to a URL."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.counts: Counter[str] = Counter()  # of "answered" and "failed" results, with those of earlier runs

    def resume(self, lines: Iterable[BatchLine], ids: ResultIds) -> None:
        """Counts the results that an earlier run has left for these lines."""

    def write(self, result: bytes) -> None:
        self._count(result)
        self._file.write(result)
        self._file.flush()

    def finish(self) -> None:
        """Call this once every line has its result."""

    def _count(self, result: bytes) -> None:
        self.counts["failed" if has_failed(result) else "answered"] += 1


class _ContinuedFile(BatchOutput):
    _torn_at: int | None = None  # where a last result begins that a kill has cut short

    def resume(self, lines: Iterable[BatchLine], ids: ResultIds) -> None:
        file = self._file
        file.seek(0)
        # Another kind of file may be huge and have no line ends, so its start is looked at first.
        start = file.read(len(codecs.BOM_UTF8) + len(_OPENING))
        if start and not start.removeprefix(codecs.BOM_UTF8).startswith(_OPENING) and start.strip():
            raise self._refusal("is not a file of results")
        file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)

        remaining = iter(lines)
        for number, result in enumerate(file, 1):
            if not result.strip():
                continue
            line = next(remaining, None)
            if line is None:
                raise self._refusal("has more lines than the input has requests")
            torn = not result.endswith(b"\n")
            # After a power cut, a file can end in zeros.
            self._check(result.rstrip(b"\0"), number, torn, line, ids)
            if torn:
                self._torn_at = file.tell() - len(result)
            else:
                self._count(result)

    def write(self, result: bytes) -> None:
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
            self._torn_at = None
        super().write(result)

    def _check(self, result: bytes, number: int, torn: bool, line: BatchLine, ids: ResultIds) -> None:
        whole_id = _WHOLE_ID.match(result)
        if whole_id and b"\0" not in result and (torn or result.rstrip().endswith(b"}")):
            difference = ids.difference(whole_id[1].decode(), line)
            if difference:
                raise self._refusal(f"has a result for line {line.number} that was made with {difference}")
        elif not (torn and self._ends_within_id(result, line, ids)):
            raise self._refusal(f"has something other than a result on its line {number}")

    def _ends_within_id(self, result: bytes, line: BatchLine, ids: ResultIds) -> bool:
        if _BEFORE_ID.startswith(result):
            return bool(self.counts)
        match = re.fullmatch(rb'\{"id":"(\w+)(",?)?', result)
        return match is not None and ids.could_begin(match[1].decode(), line)

    def _refusal(self, cause: str) -> MoonletError:
        return MoonletError(
            f"{self._file.name} {cause}, so it was left as it is. "
            "Name another --output-file, or add --overwrite to replace it."
        )


class _OverwrittenFile(BatchOutput):
    """Errors wait in a temporary file until a line is answered. With a wrong input or name, none ever is.

    One answer does not show that the run will succeed, so the old contents are kept until every line has had one.
    """

    def __init__(self, file: IO[bytes], waiting: IO[bytes]) -> None:
        super().__init__(waiting)
        self._target = file
        self._backup: Path | None = None

    def write(self, result: bytes) -> None:
        if self._file is not self._target and not has_failed(result):
            self._backup = _back_up(self._target)
            self._target.truncate(0)
            self._file.seek(0)
            shutil.copyfileobj(self._file, self._target)
            self._file = self._target
        super().write(result)

    def finish(self) -> None:
        if self._backup is None:
            raise MoonletError(f"{self._target.name} was left as it is. {_why_unanswered(self._file)}")
        if not self.counts["failed"]:
            self._backup.unlink()


class _Upload(BatchOutput):
    """Results wait in a named file, which outlasts a kill or a failed upload."""

    def __init__(self, file: IO[bytes], url: str) -> None:
        super().__init__(file)
        self._url = url

    def write(self, result: bytes) -> None:
        if not self.counts:
            print(f"Until they are uploaded, the results are kept in {self._file.name}", file=sys.stderr)
        super().write(result)

    def finish(self) -> None:
        if not self.counts["answered"]:
            raise MoonletError(f"Nothing was uploaded. {_why_unanswered(self._file)}")
        self._file.seek(0)
        try:
            httpx.put(self._url, content=self._file, timeout=600).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = transfer_failure(error)
            raise MoonletError(f"The upload failed: {cause}. The results are in {self._file.name}") from None
        Path(self._file.name).unlink()


@contextmanager
def opened_output(name: str, options: BatchOptions) -> Iterator[BatchOutput]:
    path = Path(name).expanduser()
    if name == "-":
        yield BatchOutput(sys.stdout.buffer)
    elif is_url(name):
        with _file_for_upload(options.output_tmp_dir) as file:
            yield _Upload(file, name)
    elif path.exists() and not path.is_file():
        with path.open("wb") as pipe:
            yield BatchOutput(pipe)
    else:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoonletError(f"Another run is writing to {name}.") from None
            if options.overwrite and path.stat().st_size:
                with tempfile.TemporaryFile() as waiting:
                    yield _OverwrittenFile(file, waiting)
            else:
                yield _ContinuedFile(file)


@contextmanager
def _file_for_upload(folder: str | None) -> Iterator[IO[bytes]]:
    parent = Path(folder).expanduser() if folder else None
    with tempfile.NamedTemporaryFile(prefix="moonlet-results-", suffix=".jsonl", dir=parent, delete=False) as file:
        try:
            yield file
        finally:
            if not os.fstat(file.fileno()).st_size:
                Path(file.name).unlink(missing_ok=True)


def _back_up(file: IO[bytes]) -> Path:
    path = Path(file.name)
    with tempfile.NamedTemporaryFile(prefix=f"{path.name}.", suffix=".previous", dir=path.parent, delete=False) as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy)
    print(f"Until every request is answered, what {path.name} held is kept in {copy.name}", file=sys.stderr)
    return Path(copy.name)


def _why_unanswered(results: IO[bytes]) -> str:
    results.seek(0)
    first = results.readline()
    if not first:
        return "The input has no requests."
    return f"No request was answered, and the first error is: {json.loads(first)['error']['message']}"
