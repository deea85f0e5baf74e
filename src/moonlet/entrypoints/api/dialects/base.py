"""How the objects of a request are declared, so that no field is ignored by accident.

Each object of the published APIs is a model that lists all of its fields, and each field is of one of three kinds:

    max_tokens: int | None = None                      # honoured
    user: Harmless = None                              # accepted, because it cannot change the reply
    n: Annotated[Any, Unsupported(reason, 1)] = None   # a 400 that names it, unless it is 1

The tests compare these models with the types of the official SDKs. A field that no API defines is ignored, because
clients add fields of their own, and more with each release.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, PydanticOmit, core_schema, from_json

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.messages import expect

_LONGEST_SCALAR = 32

Harmless = Annotated[Any, Field(description="Accepted. It cannot change the reply.")]


class Unsupported:
    """Marks a field that would change the reply and cannot be honoured.

    Clients often send such a field with the value that asks for nothing, so the `neutral` values are accepted.
    If none are listed, those are false, zero and the empty values.
    """

    def __init__(self, reason: str, *neutral: object) -> None:
        self.reason = reason
        self.neutral = neutral

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> NoReturn:
        raise PydanticOmit  # /openapi.json lists only what can be used

    def _check(self, value: object) -> object:
        # A multipart form sends numbers and booleans as text.
        if isinstance(value, str) and len(value) <= _LONGEST_SCALAR:
            with suppress(ValueError):
                value = from_json(value)
        is_neutral = value in self.neutral if self.neutral else not value
        if not is_neutral:
            raise PydanticCustomError("unsupported", self.reason)
        return value


class ApiObject(BaseModel):
    """A request, or an object inside one."""

    model_config = ConfigDict(defer_build=True)  # most servers never use most dialects

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        """Clients write null for a field that they leave to the server."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        """Only the first error is reported, and one for each item of a long list would take gigabytes."""
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema


def _stop_at_first_error(schema: object) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for inner in schema.values():
            _stop_at_first_error(inner)
    elif isinstance(schema, list):
        for inner in schema:
            _stop_at_first_error(inner)


Parsed = TypeVar("Parsed", bound=ApiObject)


def parse(model: type[Parsed], value: object, field: str) -> Parsed:
    """Validate the object that stands at `field` in the request."""
    try:
        return model.model_validate(expect(value, dict, field))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        message = "is required" if first["type"] == "missing" else first["msg"]
        raise RequestError(message[0].lower() + message[1:], field + path) from None


def parse_by_type(
    models: Mapping[str, type[Parsed]], value: object, field: str, noun: str, default: str | None = None
) -> Parsed:
    """Validate an object with the model that its `type` selects. Any other type is refused, as a kind of `noun`."""
    kind = expect(expect(value, dict, field).get("type") or default, str, f"{field}.type")
    if kind not in models:
        raise RequestError(f"{noun} of type {kind[:40]!r} are not supported here", f"{field}.type")
    return parse(models[kind], value, field)


def with_fields(values: object, field: str) -> Iterator[tuple[Any, str]]:
    """Yield each item of a list with the name of its place, such as `messages[3]`."""
    for index, value in enumerate(expect(values, list, field)):
        yield value, f"{field}[{index}]"
