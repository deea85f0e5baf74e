"""OpenAI's batch files. Results are written in the order of the requests, so the output alone says where a run was."""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import httpx

from moonlet.common.errors import MoonletError

_ID_PREFIX = "batch_req_1"  # with the version of how ids are made
_PIECE = 2**20


@dataclass(frozen=True)
class Line:
    number: int  # as an editor counts
    text: str | None  # None if it is too long to be read
    id: str  # of its result: a digest of the model, the line and its place


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def existing_file(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path if name != "-" and not is_url(name) and path.is_file() else None


@contextmanager
def opened_input(name: str) -> Iterator[IO[str]]:
    """It is read more than once, so a download or a pipe is first copied to a file."""
    with path.open("rb") if (path := existing_file(name)) else tempfile.TemporaryFile() as file:
        if is_url(name):
            with httpx.stream("GET", name, follow_redirects=True, timeout=60) as response:
                file.writelines(response.raise_for_status().iter_bytes())
        elif not path:
            with Path("/dev/stdin" if name == "-" else name).open("rb") as source:
                shutil.copyfileobj(source, file)
        file.seek(0)
        # Bytes that are not text become surrogates, which spoil only their own line.
        yield TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")


def lines_of(file: IO[str], model: str, longest: int) -> Iterator[Line]:
    """Those that are not blank. Line ends and byte-order marks, also of files that were joined, do not change an id."""
    file.seek(0)
    count = 0
    for number, read in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        whole, rest = len(read) <= longest or read.endswith("\n"), read
        while rest and not rest.endswith("\n"):
            rest = file.readline(_PIECE)
        if text := read.lstrip("\ufeff").strip():
            count += 1
            digest = hashlib.sha256(f"{model}\n{count}\n{text}".encode(errors="surrogatepass")).hexdigest()
            yield Line(number, text if whole else None, _ID_PREFIX + digest[:31])


def result_line(line: Line, custom_id: object, response: bytes | None, status: int, error: Any = None) -> bytes:
    """`response` is the body, in JSON."""
    head = _opening(line) + b'"custom_id":' + json.dumps(custom_id).encode()
    reply = b'{"status_code":%d,"request_id":"%b","body":%b}' % (status, line.id.encode(), response or b"")
    return b'%b,"response":%b,"error":%b}\n' % (head, reply if response else b"null", json.dumps(error).encode())


def has_failed(result: bytes) -> bool:
    return not result.rstrip().endswith(b'"error":null}')


def earlier_results(file: IO[bytes], lines: Iterable[Line]) -> Iterator[bytes]:
    """The results that `file` holds for these lines. One that a kill cut short is then removed."""
    file.seek(0)
    remaining, kept = iter(lines), 0
    for result in file:
        if result.strip():
            line = next(remaining, None)
            opening, written = _opening(line) if line else b"", result.partition(b"\0")[0]  # a power cut leaves zeros
            if not line or not (written.startswith(opening) or opening.startswith(written)):
                cause = f"for line {line.number} of this input and this model" if line else "of an input this short"
                raise MoonletError(
                    f"{file.name} holds something other than the results {cause}. "
                    "Name another --output-file, or add --overwrite to start again."
                )
            if not written.endswith(b"\n"):
                break
            yield result
        kept += len(result)
    file.truncate(kept)
    file.seek(kept)


@contextmanager
def opened_output(name: str) -> Iterator[IO[bytes]]:
    """A file keeps what it holds. Results for a URL are sent once they are complete."""
    import fcntl

    if name == "-":
        yield sys.stdout.buffer
    elif is_url(name):
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            httpx.put(name, content=file, timeout=600).raise_for_status()
    else:
        path = Path(name).expanduser()
        with path.open("a+b" if path.is_file() or not path.exists() else "wb") as file:
            try:
                if file.readable():
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoonletError(f"Another run is writing to {name}.") from None
            yield file


def _opening(line: Line) -> bytes:
    return b'{"id":"%b",' % line.id.encode()
