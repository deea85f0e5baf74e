"""Reads OpenAI's and Anthropic's output formats as vLLM's `structured_outputs`."""

from pydantic import Field

from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, parse, parse_by_type
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import expect

# The keys of `structured_outputs` that say what the answer must be. Its other keys are options.
CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


class PlainFormat(ApiObject):
    type: str


class SchemaFormat(ApiObject):
    """Chat completions put these fields under `json_schema`, and the other dialects beside `type`."""

    type: str = "json_schema"
    json_schema: Json | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: Harmless = None  # the schema is always enforced
    name: Harmless = None
    description: Harmless = None  # an annotation, like the descriptions inside the schema


FORMATS: dict[str, type[ApiObject]] = {
    "text": PlainFormat,
    "json_object": SchemaFormat,  # llama.cpp and others take a schema here too
    "json_schema": SchemaFormat,
    "structural_tag": PlainFormat,
}


def read_output_format(given: object, field: str) -> Json:
    """The result is empty if the answer is free text."""
    if given is None:
        return {}
    match parse_by_type(FORMATS, given, field, "formats"):
        case SchemaFormat(type="json_object", json_schema=None, definition=None):
            return {"json_object": True}
        case SchemaFormat() as format:
            if format.json_schema is not None:
                field = f"{field}.json_schema"
                format = parse(SchemaFormat, format.json_schema, field)
            return {"json": expect(format.definition, dict, f"{field}.schema")}
        case PlainFormat(type="structural_tag"):
            return {"structural_tag": given}
    return {}
