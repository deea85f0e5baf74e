import pytest

from moonlet.models.kimi.typescript import declare


def declared(parameters, **function):
    text = declare([{"type": "function", "function": {"name": "f", "parameters": parameters} | function}])
    return text and text.removeprefix("# Tools\n\n## functions\nnamespace functions {\n").removesuffix("\n}\n")


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({}, "any"),
        (False, "null"),
        ({"type": "integer"}, "number"),
        ({"type": ["string", "array", "object"]}, "string | Array<any> | {}"),
        ({"anyOf": [{"type": "boolean", "description": "lost"}, {"type": "null"}]}, "boolean | null"),
        ({"enum": ['a"b', 3, False, None]}, '"a"b" | 3 | False | None'),
        ({"type": "array", "items": {"type": "array"}}, "Array<Array<any>>"),
        ({"type": "array", "items": {"type": "number", "minimum": 0}}, "Array<\n    // minimum: 0\n    number\n  >"),
        ({"type": "object", "additionalProperties": True}, "{\n    [k: string]: any\n  }"),
    ],
)
def test_types(schema, written):
    assert declared({"properties": {"x": schema}}) == f"type f = (_: {{\n  x?: {written}\n}}) => any;"


def test_required_fields_come_first_each_under_its_notes():
    properties = {
        "a": {"type": "boolean", "default": True},
        "b": {"type": "string", "description": "One.\n\nTwo.", "maxLength": 5, "pattern": "^x", "default": "né"},
    }
    assert declared({"properties": properties, "required": ["b"]}, description="Does it.") == (
        "// Does it.\ntype f = (_: {\n  // One.\n\n  // Two.\n  // maxLength: 5, pattern: ^x\n"
        '  // Default: "né"\n  b: string,\n  // Default: True\n  a?: boolean\n}) => any;'
    )


def test_references_become_interfaces():
    parameters = {
        "$defs": {"Id": {"type": "integer", "description": "A key."}},
        "properties": {"child": {"$ref": "#"}, "id": {"$ref": "#/$defs/Id"}},
        "required": ["id"],
    }
    assert declared(parameters) == (
        "interface parameters {\n  child?: parameters,\n  id: Id\n}\n// A key.\ninterface Id number\n"
        "type f = (_: parameters) => any;"
    )


@pytest.mark.parametrize("schema", [{"allOf": [{}]}, {"$ref": "#/definitions/X"}, {"type": "string", "enum": [1]}, 5])
def test_anything_else_falls_back_to_json(schema):
    assert declared({"properties": {"x": schema}}) is None
