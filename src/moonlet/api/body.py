"""Reads and validates a request's body, within the server's limits."""

import asyncio
import json
import logging
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import Message

from moonlet.api.errors import ApiError
from moonlet.api.options import ServerOptions
from moonlet.chat.markup import well_formed
from moonlet.errors import RequestError

Body = TypeVar("Body", bound=BaseModel)

# A parsed value takes some 30 times the two bytes that it needs in the text, so they are counted first.
_BYTES_PER_VALUE = 64
_MAX_IGNORED_FIELDS = 200

log = logging.getLogger(__name__)
_ignored_fields: set[str] = set()  # each is logged once


async def read_body(request: Request, schema: type[Body], options: ServerOptions) -> Body:
    """Anything that does not call itself a form is taken for JSON."""
    data = await _read(request, options.max_body_bytes)
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        return _validate(await _form(request, data), schema)
    return await asyncio.to_thread(lambda: _validate(_json(data, options), schema))


async def _read(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The request body is larger than the limit of {limit:,} bytes (--max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _form(request: Request, data: bytes) -> dict[str, Any]:
    async def again() -> Message:
        return {"type": "http.request", "body": data}

    async with Request(request.scope, again).form() as form:
        return {key: value if isinstance(value, str) else await value.read() for key, value in form.items()}


def _json(data: bytes, options: ServerOptions) -> dict[str, Any]:
    def not_a_number(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    too_deep = RequestError(f"The JSON is nested deeper than the limit of {options.max_json_depth} (--max-json-depth).")

    def checked(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return value if value.isascii() else well_formed(value)
        if not isinstance(value, dict | list):
            return value
        if depth > options.max_json_depth:
            raise too_deep
        if isinstance(value, list):
            return [checked(item, depth + 1) for item in value]
        return {checked(key, depth): checked(item, depth + 1) for key, item in value.items()}

    if data.count(b",") > (most := max(2**20, options.max_body_bytes // _BYTES_PER_VALUE)):
        raise ApiError(413, f"The request body has more than {most:,} commas; raise --max-body-bytes to allow more.")
    try:
        fields = json.loads(data, parse_constant=not_a_number)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    return checked(fields, 1)


def _validate(fields: dict[str, Any], schema: type[Body]) -> Body:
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
