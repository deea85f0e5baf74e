"""Reads and validates a request's body, within the server's limits."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import Message

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.forms import nested_fields
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import ALLOWANCE, scratch, take_async
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.inputs.chat.markup import well_formed

Body = TypeVar("Body", bound=BaseModel)

# A parsed value takes some 30 times the two bytes that it needs in the text, so values are counted before parsing.
_BYTES_PER_VALUE = 64
_PIECE = 2**20
# A smaller body never waits for memory, and is parsed sooner than a thread could be woken.
_INLINE_BYTES = ALLOWANCE // 256
_LARGE_BYTES = 16 * 2**20
_MAX_IGNORED_FIELDS = 200
_LARGE_PARSE_LOCK = threading.Lock()

log = logging.getLogger(__name__)
_ignored_fields: set[str] = set()  # Each is logged once.


async def read_body(request: Request, options: ServerOptions) -> bytearray:
    """Memory is taken as the body arrives, so that a length which is only stated costs nothing."""
    limit = options.max_body_bytes
    timeout = options.client_timeout
    too_large = ApiError(413, f"The request body is larger than the limit of {limit:,} bytes (--max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    charged = 0
    try:
        async with asyncio.timeout(timeout) as deadline:
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
                if len(body) - charged >= _PIECE:
                    deadline.reschedule(None)  # A wait for memory is not the client's fault.
                    await take_async(len(body) - charged)
                    charged = len(body)
                    deadline.reschedule(asyncio.get_running_loop().time() + timeout)
    except TimeoutError:
        raise ApiError(408, f"Less than a MiB of the body came in {timeout:g} seconds (--client-timeout).") from None
    await take_async(len(body) - charged)
    return body


async def parse_body(request: Request, data: bytearray, schema: type[Body], options: ServerOptions) -> Body:
    """Anything that does not call itself a form is taken for JSON. `data` is emptied, and the fields take its place."""

    def parse() -> Body:
        return validate(parse_json(data, options), schema)

    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        return validate(await _parse_form(request, data), schema)
    return parse() if len(data) < _INLINE_BYTES else await asyncio.to_thread(parse)


async def _parse_form(request: Request, data: bytearray) -> dict[str, Any]:
    async def receive_again() -> Message:
        piece = bytes(data[:_PIECE])
        del data[:_PIECE]
        await asyncio.sleep(0)  # The parser runs on the event loop, so others get a turn between pieces.
        return {"type": "http.request", "body": piece, "more_body": bool(data)}

    async with Request(request.scope, receive_again).form() as form:
        items = [(key, value if isinstance(value, str) else await value.read()) for key, value in form.multi_items()]
    return nested_fields(items)


def parse_json(data: bytearray, options: ServerOptions) -> dict[str, Any]:
    """Returns the fields of a JSON object, and empties `data`."""
    too_deep = RequestError(f"The JSON is nested deeper than the limit of {options.max_json_depth} (--max-json-depth).")

    def checked(value: Any, depth: int) -> Any:
        if isinstance(value, str) and not value.isascii():
            keep(3 * len(value))
            return well_formed(value)
        if not isinstance(value, dict | list):
            return value
        if depth > options.max_json_depth:
            raise too_deep
        if isinstance(value, list):
            return [checked(item, depth + 1) for item in value]
        return {checked(key, depth): checked(item, depth + 1) for key, item in value.items()}

    value_bytes = _BYTES_PER_VALUE * _count_values(data, options)
    # The parser first makes one string of the body. A single wide character makes that four times as large.
    text_bytes = len(data) if data.isascii() else 4 * len(data)
    with scratch(text_bytes + len(data) + 2 * value_bytes) as keep:
        try:
            with _spaced_out(len(data)):
                fields = json.loads(_take_text(data), parse_constant=_refuse_constant)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise RequestError(f"The request body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError("The request body must be a JSON object.")
        keep(value_bytes)
        return checked(fields, 1)


def _take_text(data: bytearray) -> str:
    """Decodes as `json.loads` does, but frees the bytes before the parser makes its own copy."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    data.clear()
    return text


def _count_values(data: bytearray, options: ServerOptions) -> int:
    """Returns an upper bound. It goes a piece at a time, so as not to hold the interpreter for long."""
    count = 0
    for start in range(0, len(data), _PIECE):
        for mark in b",[{":
            if data.find(mark, start, start + _PIECE) >= 0:  # Finding is far faster than counting.
                count += data.count(mark, start, start + _PIECE)
    limit = max(2**20, options.max_body_bytes // _BYTES_PER_VALUE)
    if count > limit:
        message = f"The request body has more than {limit:,} commas and brackets; raise --max-body-bytes to allow more."
        raise ApiError(413, message)
    return count


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


@contextmanager
def _spaced_out(size: int) -> Iterator[None]:
    """Parsing holds the interpreter, up to a second for the largest body. The event loop gets to run between two."""
    if size < _LARGE_BYTES:
        yield
        return
    with _LARGE_PARSE_LOCK:
        time.sleep(0.05)
        yield


def validate(fields: dict[str, Any], schema: type[Body]) -> Body:
    takes_any_field = schema.model_config.get("extra") == "allow"
    for name in () if takes_any_field else fields.keys() - schema.model_fields.keys() - _ignored_fields:
        if len(_ignored_fields) < _MAX_IGNORED_FIELDS:
            _ignored_fields.add(name)
            log.warning(f"Requests have the field {name[:60]!r}, which moonlet ignores.")
    try:
        # Clients write null for a field that they leave to the server.
        return schema.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(first["msg"][0].lower() + first["msg"][1:], _field_name(fields, first["loc"])) from None


def _field_name(value: Any, location: tuple[int | str, ...]) -> str:
    """pydantic's locations also name the members of unions, which are not in the request."""
    name = ""
    for step in location:
        if isinstance(value, dict) and (step in value or not name):
            name += f".{step}"
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int):
            name += f"[{step}]"
            value = value[step]
    return name.removeprefix(".")
