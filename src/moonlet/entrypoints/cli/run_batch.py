"""`moonlet run-batch`. Each line goes to the server's own routes, by a call and not through a socket."""

import asyncio
import gc
import itertools
import json
import os
import sqlite3
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import IO

import httpx

from moonlet.common.errors import MoonletError
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.app import create_app
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.cli.batch_ids import ResultIds
from moonlet.entrypoints.cli.batch_input import BadLine, BatchLine, http_request, is_url, opened_input, read_lines
from moonlet.entrypoints.cli.batch_output import BatchOutput, opened_output, result_line
from moonlet.entrypoints.cli.commands import BatchOptions
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.serve import for_serving
from moonlet.loading.progress import shown_progress

# The bound on the lines that are running, and the results that wait for an earlier one.
_MAX_HELD_BYTES = 2**28
_BYTES_PER_TASK = 2048


def run(launch: LaunchLine[BatchOptions]) -> None:
    source = launch.options.input_file
    target = launch.options.output_file
    if not (source and target):
        raise MoonletError("Name the requests with -i and the results with -o.")
    if _same_place(source, target):
        raise MoonletError("The results need another file than the requests.")
    try:
        with leaving_on_interrupt(), opened_input(source) as requests, opened_output(target, launch.options) as output:
            _answer(launch, requests, output)
            output.finish()
    except BrokenPipeError:
        raise
    except (OSError, UnicodeError) as error:
        raise MoonletError(f"The batch's files cannot be read or written: {error}") from None
    counts = output.counts
    print(f"{counts['answered']:,} requests were answered, and {counts['failed']:,} have an error.", file=sys.stderr)


def _same_place(source: str, target: str) -> bool:
    if is_url(source) or is_url(target):
        return source == target
    try:
        # The shell may have pointed standard input or output at the other file.
        first = os.fstat(0) if source == "-" else Path(source).expanduser().stat()
        second = os.fstat(1) if target == "-" else Path(target).expanduser().stat()
    except OSError:
        return False
    return stat.S_ISREG(first.st_mode) and os.path.samestat(first, second)


def _answer(launch: LaunchLine[BatchOptions], requests: IO[str], output: BatchOutput) -> None:
    settings = launch.settings
    options = launch.options
    ids = ResultIds(settings, options)
    total = sum(1 for _ in read_lines(requests, options.max_body_bytes))
    output.resume(read_lines(requests, options.max_body_bytes), ids)
    earlier = output.counts.total()
    if earlier:
        print(f"{options.output_file} already holds {earlier:,} of the {total:,} results.", file=sys.stderr)
    if earlier == total:
        return

    engine = Engine(for_serving(settings, ProcessRank.of(settings, os.environ)))
    with closing(engine), shown_progress("Requests", "{:,}".format) as report:
        ids.read_checkpoint()
        runner = _BatchRunner(Service(engine, options), ids, output, lambda done: report(done, total - earlier))
        gc.freeze()  # so that collections skip all that was loaded
        asyncio.run(runner.run(read_lines(requests, options.max_body_bytes), earlier))


class _BatchRunner:
    """Starts lines as others end. The results of lines that overtake a slow one wait in memory for their turn."""

    def __init__(self, service: Service, ids: ResultIds, output: BatchOutput, report: Callable[[int], object]) -> None:
        self._engine = service.engine
        self._ids = ids
        self._output = output
        self._report = report
        self._app = create_app(service)
        self._transport = httpx.ASGITransport(self._app)
        self._free_slots = min(2 * self._engine.settings.all_seqs, service.options.max_open_requests)
        self._unwritten: deque[asyncio.Task[bytes]] = deque()
        self._held_bytes = 0
        self._num_finished = 0
        self._one_finished = asyncio.Event()
        # This database is a temporary file, because the ids of a long batch would fill the memory.
        self._custom_ids = sqlite3.connect("")
        self._custom_ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    async def run(self, lines: Iterable[BatchLine], skipped: int) -> None:
        lines = iter(lines)
        with closing(self._custom_ids):
            for line in itertools.islice(lines, skipped):
                self._parse(line)  # records its custom_id, which a later line must not repeat
            async with self._app.router.lifespan_context(self._app):
                for line in lines:
                    while not self._free_slots or self._held_bytes >= _MAX_HELD_BYTES:
                        await self._write_finished()
                    self._free_slots -= 1
                    self._held_bytes += _BYTES_PER_TASK + len(line.text)
                    self._unwritten.append(asyncio.create_task(self._result(line)))
                while self._unwritten:
                    await self._write_finished()

    async def _write_finished(self) -> None:
        await self._one_finished.wait()
        self._one_finished.clear()
        if self._engine.stopped:
            # A dead engine's errors are not the lines' fault. They get no result, so the next run answers them.
            raise self._engine.stopped
        while self._unwritten and self._unwritten[0].done():
            result = self._unwritten.popleft().result()
            self._output.write(result)
            self._held_bytes -= _BYTES_PER_TASK + len(result)
        self._report(self._num_finished)

    async def _result(self, line: BatchLine) -> bytes:
        try:
            custom_id, request = self._parse(line)
            response = None
            usage = None
            error = None
            if isinstance(request, BadLine):
                error = {"code": request.code, "message": f"Line {line.number}: {request}."}
            else:
                response = await self._transport.handle_async_request(request)
                body = json.loads(await response.aread())
                if response.is_success:
                    usage = body["usage"]
                else:
                    # OpenAI reports a refusal only in the response. vLLM's users look for it in `error` too.
                    error = {"code": body["error"]["type"], "message": body["error"]["message"]}
            result_id = self._ids.for_result(line, usage, self._engine.memory.context_length)
            result = result_line(result_id, custom_id, response, error)
            self._held_bytes += len(result) - len(line.text)
            return result
        finally:
            self._free_slots += 1
            self._num_finished += 1
            self._one_finished.set()

    def _parse(self, line: BatchLine) -> tuple[object, httpx.Request | BadLine]:
        """Returns the line's `custom_id` if it has one, and its request or what is wrong with it."""
        custom_id = None
        try:
            fields = line.fields()
            if type(fields.get("custom_id")) not in (str, int):
                raise BadLine("missing_required_parameter", "custom_id must be a string")
            custom_id = fields["custom_id"]
            self._record(custom_id, line.number)
            return custom_id, http_request(fields)
        except BadLine as fault:
            return custom_id, fault

    def _record(self, custom_id: object, line_number: int) -> None:
        key = json.dumps(custom_id)
        if not self._custom_ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line_number)).rowcount:
            [first] = self._custom_ids.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
            raise BadLine("duplicate_custom_id", f"line {first} has the same custom_id")
