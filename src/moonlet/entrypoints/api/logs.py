"""The server's log: a line for each request, as text or as JSON.

People who may not read the requests read the log. So it holds no key, nothing that opens a stored response, and no
prompt unless the operator asks for that.
"""

import json
import logging
import re
from datetime import UTC, datetime

from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import CLIENT_LEFT, RequestRecord, shorten_hex, without_response_ids

log = logging.getLogger("moonlet.requests")

# Clients choose paths and ids, and errors may quote them.
_MAX_NAME_LENGTH = 200
_MAX_ERROR_LENGTH = 400
_URL = re.compile(r"(https?://)(?:[^\s/'\"]*@)?([^\s/?#'\"]*)[^\s'\"]*", re.IGNORECASE)


def configure(options: ServerOptions) -> None:
    verbose_enough = options.uvicorn_log_level in (None, "info", "debug", "trace")
    logs_requests = options.enable_log_requests or (verbose_enough and not options.disable_uvicorn_access_log)
    log.setLevel(logging.INFO if logs_requests else logging.WARNING)
    logging.getLogger("moonlet.models").setLevel(logging.INFO if verbose_enough else logging.WARNING)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonFormatter() if options.log_format == "json" else _TextFormatter())
        handler.addFilter(_is_not_wire_dump)


def log_request(record: RequestRecord, options: ServerOptions) -> None:
    is_routine = record.path in options.quiet_paths and not 400 <= record.status < 500
    if is_routine or not log.isEnabledFor(logging.INFO):
        return
    request_id = record.public_id
    fields: dict[str, object] = {
        "client": record.client,
        "method": record.method,
        "path": shorten_hex(record.path)[:_MAX_NAME_LENGTH],
        "model": record.model,
        "status": record.status,
        "seconds": record.since_arrival(record.ended),
        "id": request_id and request_id[:_MAX_NAME_LENGTH],
        "error": record.error and _public_error(record.error),
    }
    if record.status == CLIENT_LEFT:  # the client may have left before its prompt was tokenized
        fields["body_bytes"] = record.body_bytes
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
        fields |= record.parameters
        fields["prompt"] = record.prompt
    log.info("request", extra={"fields": {name: value for name, value in fields.items() if value is not None}})


def _public_error(message: str) -> str:
    """Parsers quote their input on the lines after the first, and a URL may hold a password or a signature."""
    first_line = message.partition("\n")[0][:_MAX_ERROR_LENGTH]
    return shorten_hex(_URL.sub(r"\1\2", first_line))


def _is_not_wire_dump(record: logging.LogRecord) -> bool:
    """At the lowest levels uvicorn and websockets print headers and frames, with the keys and prompts in them."""
    if record.name == "uvicorn.asgi":
        return False
    return record.levelno > logging.DEBUG or not str(record.msg).startswith(("< ", "> "))


class _TextFormatter(logging.Formatter):
    """Values are written as ASCII JSON, so that none can end its line, pass for a field or command a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None)
        if not fields:
            return without_response_ids(super().format(record))
        pairs = [f"{name}={json.dumps(value)}" for name, value in fields.items()]
        return " ".join([_timestamp(record), *pairs])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = without_response_ids(super().format(record))
        head = {"time": _timestamp(record), "level": record.levelname.lower(), "message": message}
        return json.dumps(head | getattr(record, "fields", {}))


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
