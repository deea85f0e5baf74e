"""The server's log: a line for each request, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import Record

log = logging.getLogger("moonlet.requests")

_LONGEST = 200  # of a path or an id, which clients choose


def configure(options: ServerOptions) -> None:
    wanted = options.uvicorn_log_level in (None, "info", "debug", "trace") and not options.disable_uvicorn_access_log
    log.setLevel(logging.INFO if wanted or options.enable_log_requests else logging.WARNING)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Json() if options.log_format == "json" else _Text())


def log_request(record: Record, options: ServerOptions) -> None:
    if not log.isEnabledFor(logging.INFO) or record.path in options.quiet_paths:
        return
    fields: dict[str, object] = {
        "client": record.client,
        "method": record.method,
        "path": record.path[:_LONGEST],
        "status": record.status,
        "seconds": record.since_arrival(record.ended),
        "id": record.id and record.id[:_LONGEST],
    }
    if record.parameters:
        fields |= {
            "queue_seconds": record.since_arrival(record.scheduled),
            "first_token_seconds": record.since_arrival(record.first_token),
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "completion_tokens": record.completion_tokens,
            "finish_reason": ",".join(sorted(record.finish_reasons)),
        }
    if options.enable_log_requests:
        fields |= record.parameters | {"prompt": record.prompt}
    log.info("request", extra={"fields": {name: value for name, value in fields.items() if value is not None}})


class _Text(logging.Formatter):
    """Values are written as JSON's ASCII, so that none can end its line, pass for a field or command a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        if not (fields := getattr(record, "fields", None)):
            return super().format(record)
        return " ".join([_time(record), *(f"{name}={json.dumps(value)}" for name, value in fields.items())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {"time": _time(record), "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(head | getattr(record, "fields", {}))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
