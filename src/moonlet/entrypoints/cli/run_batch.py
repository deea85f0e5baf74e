"""`moonlet run-batch`. Each line goes to the server's own routes, by a call and not through a socket."""

import asyncio
import gc
import itertools
import json
import os
import sqlite3
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import IO, Any

import httpx

from moonlet.common.errors import MoonletError
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.app import create_app
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.cli.batch_files import (
    Line,
    earlier_results,
    existing_file,
    has_failed,
    lines_of,
    opened_input,
    opened_output,
    result_line,
)
from moonlet.entrypoints.cli.commands import BatchOptions
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import Launch
from moonlet.entrypoints.cli.serve import for_serving
from moonlet.loading.progress import shown_progress

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_HELD_BYTES = 2**28  # of lines that run, and of results that wait for an earlier one
_TASK_BYTES = 2048


def run(launch: Launch[BatchOptions]) -> None:
    source, target = launch.options.input_file, launch.options.output_file
    if not (source and target):
        raise MoonletError("Name the requests with -i and the results with -o.")
    try:
        if (first := existing_file(source)) and (second := existing_file(target)) and first.samefile(second):
            raise MoonletError("The results need another file than the requests.")
        with leaving_on_interrupt(), opened_input(source) as requests, opened_output(target) as results:
            _run(launch, requests, results)
    except BrokenPipeError:
        raise
    except (OSError, UnicodeError, httpx.HTTPError) as error:
        raise MoonletError(f"The batch's files cannot be read or written: {error}") from None


def _run(launch: Launch[BatchOptions], requests: IO[str], results: IO[bytes]) -> None:
    settings, options = launch.settings, launch.options
    model = " ".join([settings.model.model, *options.served_model_name])

    def lines() -> Iterable[Line]:
        return lines_of(requests, model, options.max_body_bytes)

    total, outcomes = sum(1 for _ in lines()), Counter[bool]()
    if results.readable():
        if options.overwrite:
            results.truncate(0)
        outcomes.update(map(has_failed, earlier_results(results, lines())))
    if earlier := outcomes.total():
        print(f"{options.output_file} already holds {earlier:,} of the {total:,} results.", file=sys.stderr)

    if earlier < total:
        engine = Engine(for_serving(settings, ProcessRank.of(settings, os.environ)))
        with closing(engine), shown_progress("Requests", "{:,}".format) as report:

            def write(result: bytes) -> None:
                results.write(result)
                results.flush()
                outcomes[has_failed(result)] += 1

            batch = _Batch(Service(engine, options), write, lambda done: report(done, total - earlier))
            gc.freeze()  # so that collections skip all that was loaded
            asyncio.run(batch.run(lines(), earlier))
    print(f"{outcomes[False]:,} requests were answered, and {outcomes[True]:,} have an error.", file=sys.stderr)


class _BadLine(Exception):
    """With an error's code and message."""


class _Batch:
    """Lines start as others end, while the results of those that overtook a slow one wait in memory for their turn."""

    def __init__(self, service: Service, write: Callable[[bytes], None], report: Callable[[int], object]) -> None:
        self._engine, self._write, self._report = service.engine, write, report
        self._app = create_app(service)
        self._transport = httpx.ASGITransport(self._app)
        self._room = min(2 * self._engine.settings.all_seqs, service.options.max_open_requests)
        self._seen = sqlite3.connect("")  # a temporary file, since the ids of a long batch would fill the memory
        self._seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        self._unwritten: deque[asyncio.Task[bytes]] = deque()
        self._held = self._done = 0
        self._ended = asyncio.Event()

    async def run(self, lines: Iterable[Line], skipped: int) -> None:
        lines = iter(lines)
        for line in itertools.islice(lines, skipped):
            self._read(line)  # for its id
        async with self._app.router.lifespan_context(self._app):
            for line in lines:
                while not self._room or self._held >= _HELD_BYTES:
                    await self._write_ended()
                self._room, self._held = self._room - 1, self._held + _TASK_BYTES + len(line.text or "")
                self._unwritten.append(asyncio.create_task(self._result(line)))
            while self._unwritten:
                await self._write_ended()

    async def _write_ended(self) -> None:
        await self._ended.wait()
        self._ended.clear()
        if self._engine.stopped:  # its errors are not the lines', which the next run is to answer
            raise self._engine.stopped
        while self._unwritten and self._unwritten[0].done():
            self._write(result := self._unwritten.popleft().result())
            self._held -= _TASK_BYTES + len(result)
        self._report(self._done)

    async def _result(self, line: Line) -> bytes:
        try:
            custom_id, request = self._read(line)
            if isinstance(request, httpx.Request):
                response = await self._transport.handle_async_request(request)
                result = result_line(line, custom_id, await response.aread(), response.status_code, _error(response))
            else:
                result = result_line(line, custom_id, None, 400, request)
            self._held += len(result) - len(line.text or "")
            return result
        finally:
            self._room, self._done = self._room + 1, self._done + 1
            self._ended.set()

    def _read(self, line: Line) -> tuple[object, httpx.Request | dict[str, str]]:
        """Its `custom_id` if it has one, and its request or what is wrong with it."""
        custom_id = None
        try:
            fields = _fields(line)
            if type(fields.get("custom_id")) not in (str, int):
                raise _BadLine("missing_required_parameter", "custom_id must be a string")
            key = json.dumps(custom_id := fields["custom_id"])
            if not self._seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line.number)).rowcount:
                [first] = self._seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
                raise _BadLine("duplicate_custom_id", f"line {first} has the same custom_id")
            return custom_id, _request(fields)
        except RecursionError:
            code, cause = "invalid_json_line", "it is nested too deeply"
        except _BadLine as fault:
            code, cause = fault.args
        return custom_id, {"code": code, "message": f"Line {line.number}: {cause}."}


def _fields(line: Line) -> dict[str, Any]:
    if line.text is None:
        raise _BadLine("line_too_long", "it is longer than --max-body-bytes")
    try:
        fields = json.loads(line.text.encode())
    except UnicodeError:
        raise _BadLine("invalid_json_line", "it is not UTF-8; save the file as that") from None
    except ValueError as error:
        raise _BadLine("invalid_json_line", f"it is not JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(fields, dict):
        raise _BadLine("invalid_json_line", "it must be one JSON object")
    return fields


def _request(fields: dict[str, Any]) -> httpx.Request:
    if str(fields.get("method", "POST")).upper() != "POST":
        raise _BadLine("invalid_method", "method must be POST")
    if fields.get("url") not in _ROUTES:
        raise _BadLine("invalid_url", f"url must be one of {', '.join(_ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        raise _BadLine("missing_required_parameter", "body must be an object")
    return httpx.Request("POST", f"http://batch{fields['url']}", content=json.dumps(body | {"stream": False}))


def _error(response: httpx.Response) -> dict[str, str] | None:
    """OpenAI leaves a refusal in the response alone. vLLM's users look for it here."""
    if response.is_success:
        return None
    error = response.json()["error"]
    return {"code": error["type"], "message": error["message"]}
