"""Reads the requests of `moonlet run-batch` from a file in OpenAI's batch format."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import httpx

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.api.pooling import routes as pooling

_GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
ROUTES = (*_GENERATING_ROUTES, *pooling.POSTS)
_CHUNK_CHARS = 2**20


class BadLine(Exception):
    def __init__(self, code: str, cause: str) -> None:
        super().__init__(cause)
        self.code = code


@dataclass(frozen=True)
class BatchLine:
    number: int  # as an editor counts, with the blank lines
    position: int  # among the requests, from 1
    text: str  # only its start if it is too long
    too_long: bool

    def fields(self) -> dict[str, Any]:
        if self.too_long:
            raise BadLine("line_too_long", "it is longer than --max-body-bytes")
        try:
            fields = json.loads(self.text.encode())
        except UnicodeError:
            raise BadLine("invalid_json_line", "it is not UTF-8; save the file as that") from None
        except ValueError as error:
            raise BadLine("invalid_json_line", f"it is not JSON ({getattr(error, 'msg', error)})") from None
        except RecursionError:
            raise BadLine("invalid_json_line", "it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise BadLine("invalid_json_line", "it must be one JSON object")
        return fields


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@contextmanager
def opened_input(name: str) -> Iterator[IO[str]]:
    """The input is read more than once, so a download or a pipe is first copied to a temporary file."""
    path = Path(name).expanduser()
    is_file = name != "-" and not is_url(name) and path.is_file()
    with path.open("rb") if is_file else tempfile.TemporaryFile() as file:
        if is_url(name):
            _download(name, file)
        elif name == "-":
            shutil.copyfileobj(sys.stdin.buffer, file)
        elif not is_file:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, file)
        file.seek(0)
        # Bytes that are not text become surrogates, which spoil only their own line.
        yield TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")


def read_lines(file: IO[str], longest: int) -> Iterator[BatchLine]:
    """Yields the lines that are not blank, without line ends or the byte-order marks of files that were joined."""
    file.seek(0)
    position = 0
    for number, start in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        too_long = len(start) > longest and not start.endswith("\n")
        rest = start
        while rest and not rest.endswith("\n"):
            rest = file.readline(_CHUNK_CHARS)
        text = start.lstrip("\ufeff").strip()
        if text:
            position += 1
            yield BatchLine(number, position, text, too_long)


def http_request(fields: dict[str, Any]) -> httpx.Request:
    if str(fields.get("method", "POST")).upper() != "POST":
        raise BadLine("invalid_method", "method must be POST")
    if fields.get("url") not in ROUTES:
        raise BadLine("invalid_url", f"url must be one of {', '.join(ROUTES)}")
    body = fields.get("body")
    if not isinstance(body, dict):
        raise BadLine("missing_required_parameter", "body must be an object")
    if body.get("encoding_format") in ("bytes", "bytes_only"):
        raise BadLine("invalid_request_error", "encoding_format must be float or base64, since a result is JSON")
    try:
        content = json.dumps(body | {"stream": False})
    except RecursionError:
        raise BadLine("invalid_json_line", "it is nested too deeply") from None
    headers = {"Content-Type": "application/json"}
    return httpx.Request("POST", f"http://localhost{fields['url']}", headers=headers, content=content)


def transfer_failure(error: Exception) -> str:
    """Leaves out the URL, whose query may be a credential."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"the server answered {error.response.status_code} {error.response.reason_phrase}"
    return str(error).rstrip(".") or type(error).__name__


def _download(url: str, file: IO[bytes]) -> None:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            file.writelines(response.raise_for_status().iter_bytes())
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MoonletError(f"The requests cannot be downloaded: {transfer_failure(error)}.") from None
