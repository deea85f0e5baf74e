"""The routes read their bodies themselves, so FastAPI does not know their schemas. This adds them to /openapi.json."""

import json
from collections.abc import Mapping
from functools import cache

from fastapi import FastAPI
from pydantic import BaseModel

from moonlet.entrypoints.api.transport import Json


def describe_bodies(app: FastAPI, schemas: Mapping[str, type[BaseModel]]) -> None:
    """`schemas` has the body of each POST route, by path."""
    describe_routes = app.openapi

    @cache
    def describe() -> Json:
        document = describe_routes()
        for path, schema in schemas.items():
            media_type = "multipart/form-data" if "file" in schema.model_fields else "application/json"
            content = {media_type: {"schema": _inlined(schema.model_json_schema())}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document

    app.openapi = describe  # type: ignore[method-assign]


def _inlined(schema: Json) -> Json:
    """Return the schema without references, which in an OpenAPI document would start from the wrong root."""
    definitions = schema.pop("$defs", {})

    def resolved(part: Json) -> Json:
        return definitions[part["$ref"].split("/")[-1]] if "$ref" in part else part

    inlined: Json = json.loads(json.dumps(schema), object_hook=resolved)
    return inlined
