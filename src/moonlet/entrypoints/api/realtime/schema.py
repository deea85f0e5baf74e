"""The base of every object that a Realtime client sends."""

from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.transport import Json

_MESSAGES = {"missing": "is required", "extra_forbidden": "the Realtime API has no such field here"}


class RealtimeModel(BaseModel):
    """A field that is not declared is refused, as it is by OpenAI, so that none can be accepted and then ignored."""

    model_config = ConfigDict(extra="forbid")

    # Null switches these fields off. For any other field, clients write null to leave it to the server.
    nullable: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None or name in cls.nullable}
        # Only the first error is reported, and one for each of a million unknown fields would take gigabytes.
        unknown = [name for name in fields if name not in cls.model_fields]
        for name in unknown[1:]:
            del fields[name]
        return fields


Model = TypeVar("Model", bound=RealtimeModel)


def parse(given: Json, schema: type[Model], field: str = "") -> Model:
    """Validate an object that stands at `field` of an event, or the event itself."""
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    message = _MESSAGES.get(first["type"]) or first["msg"][0].lower() + first["msg"][1:]
    # A location also names the members of unions, which are not in the event. Those steps are skipped.
    value: Any = given
    for step in first["loc"]:
        if isinstance(value, list) and isinstance(step, int):
            field += f"[{step}]"
            value = value[step]
        elif isinstance(value, dict) and (step in value or first["type"] == "missing"):
            field += f".{step}"
            value = value.get(step)
    raise RequestError(message, field.removeprefix("."))
