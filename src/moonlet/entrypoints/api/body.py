"""Reads and validates a request's body, within the server's limits."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request
from starlette.types import Message

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import ALLOWANCE, scratch, take, take_async
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.inputs.chat.markup import well_formed

Body = TypeVar("Body", bound=BaseModel)

# A parsed value takes some 30 times the two bytes that it needs in the text, so they are counted first.
_BYTES_PER_VALUE = 64
_PIECE = 2**20
_INLINE_BYTES = ALLOWANCE // 256  # less never waits for memory, and is parsed sooner than a thread could be woken
_MAX_IGNORED_FIELDS = 200
_PARSING = threading.Lock()

log = logging.getLogger(__name__)
_ignored_fields: set[str] = set()  # each is logged once


async def read_body(request: Request, options: ServerOptions) -> bytearray:
    """Memory is taken as the body arrives, so that a length which is only stated costs nothing."""
    limit, patience = options.max_body_bytes, options.client_timeout
    too_large = ApiError(413, f"The request body is larger than the limit of {limit:,} bytes (--max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, paid = bytearray(), 0
    try:
        async with asyncio.timeout(patience) as deadline:
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
                if len(body) - paid >= _PIECE:
                    deadline.reschedule(None)
                    await take_async(len(body) - paid)
                    paid = len(body)
                    deadline.reschedule(asyncio.get_running_loop().time() + patience)
    except TimeoutError:
        raise ApiError(408, f"Less than a MiB of the body came in {patience:g} seconds (--client-timeout).") from None
    await take_async(len(body) - paid)
    return body


async def parse_body(request: Request, data: bytearray, schema: type[Body], options: ServerOptions) -> Body:
    """Anything that does not call itself a form is taken for JSON. `data` is emptied; the fields take its place."""

    def parse() -> Body:
        return validate(parse_json(data, options), schema)

    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        return validate(await _form(request, data), schema)
    return parse() if len(data) < _INLINE_BYTES else await asyncio.to_thread(parse)


async def _form(request: Request, data: bytearray) -> dict[str, Any]:
    async def again() -> Message:
        piece, data[:_PIECE] = bytes(data[:_PIECE]), b""
        await asyncio.sleep(0)  # the parser runs on the event loop
        return {"type": "http.request", "body": piece, "more_body": bool(data)}

    async with Request(request.scope, again).form() as form:
        return {key: value if isinstance(value, str) else await value.read() for key, value in form.items()}


def parse_json(data: bytearray, options: ServerOptions) -> dict[str, Any]:
    too_deep = RequestError(f"The JSON is nested deeper than the limit of {options.max_json_depth} (--max-json-depth).")

    def checked(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if value.isascii():
                return value
            keep(3 * len(value))  # one wide character widens them all
            return well_formed(value)
        if not isinstance(value, dict | list):
            return value
        if depth > options.max_json_depth:
            raise too_deep
        if isinstance(value, list):
            return [checked(item, depth + 1) for item in value]
        return {checked(key, depth): checked(item, depth + 1) for key, item in value.items()}

    pieces = [(mark, start, start + _PIECE) for start in range(0, len(data), _PIECE) for mark in b",[{"]
    values = sum(data.count(*piece) for piece in pieces if data.find(*piece) >= 0)  # finding is the faster by far
    if values > (most := max(2**20, options.max_body_bytes // _BYTES_PER_VALUE)):
        raise ApiError(
            413, f"The request body has more than {most:,} commas and brackets; raise --max-body-bytes to allow more."
        )
    with scratch(2 * len(data) + 2 * _BYTES_PER_VALUE * values) as keep:
        try:
            fields = _loads(data)
        except RecursionError:
            raise too_deep from None
        data.clear()
        if not isinstance(fields, dict):
            raise RequestError("The request body must be a JSON object.")
        keep(_BYTES_PER_VALUE * values)
        return checked(fields, 1)


def _loads(data: bytearray) -> object:
    """Python's parser first makes one string of it all, which a single emoji makes four times as large.

    So it gets only what pydantic's refuses: byte-order marks, UTF-16 and halves of surrogate pairs.
    """

    def not_a_number(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    with suppress(ValueError), _spaced(len(data)):
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    take(0 if data.isascii() else 4 * len(data))
    try:
        with _spaced(len(data)):
            return json.loads(data, parse_constant=not_a_number)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None


@contextmanager
def _spaced(size: int) -> Iterator[None]:
    """A parser holds the interpreter, up to a second for the largest body. The event loop runs between two such."""
    if size < 16 * _PIECE:
        yield
        return
    with _PARSING:
        time.sleep(0.05)
        yield


def validate(fields: dict[str, Any], schema: type[Body]) -> Body:
    for name in fields.keys() - schema.model_fields.keys() - _ignored_fields:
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
            name, value = f"{name}.{step}", value.get(step)
        elif isinstance(value, list) and isinstance(step, int):
            name, value = f"{name}[{step}]", value[step]
    return name.removeprefix(".")
