"""The routes of Ollama's API. Those that download and delete are the operator's, in `management.py`."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from moonlet.entrypoints.api.ollama import embeddings, generation, listing
from moonlet.entrypoints.api.ollama.fields import OllamaModelRequest, OllamaRunRequest, timestamp
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, answer, json_response

# Clients compare this with the release of Ollama that brought a feature, and some refuse to work with an older one.
# It is the release that brought the newest feature that is served here, log-probabilities.
_API_VERSION = "0.12.11"

_Endpoint = Callable[[Service, Any], Awaitable[Response]]

_RUNS: dict[str, tuple[type[OllamaRunRequest], _Endpoint]] = {
    "/api/chat": (generation.OllamaChatRequest, generation.chat),
    "/api/generate": (generation.OllamaGenerateRequest, generation.generate),
    "/api/embed": (embeddings.OllamaEmbedRequest, embeddings.embed),
    "/api/embeddings": (embeddings.OllamaEmbeddingsRequest, embeddings.embeddings),
}
BODIES: dict[str, type[OllamaModelRequest]] = {
    **{path: schema for path, (schema, _) in _RUNS.items()},
    "/api/show": listing.OllamaShowRequest,
}


def add_routes(app: FastAPI, models: ServedModels) -> None:
    options = models.shared.options

    def run_route(schema: type[OllamaRunRequest], endpoint: _Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            return await answer(request, schema, options, partial(_run, models, endpoint))

        return route

    for path, (schema, endpoint) in _RUNS.items():
        app.post(path)(run_route(schema, endpoint))

    @app.post("/api/show")
    async def show_ollama_model(request: Request) -> Response:
        async def show(body: listing.OllamaShowRequest) -> Response:
            return json_response(await listing.show(models, body))

        return await answer(request, listing.OllamaShowRequest, options, show)

    @app.get("/api/tags")
    async def list_ollama_models() -> Response:
        return json_response(await listing.tags(models))

    @app.get("/api/ps")
    async def list_loaded_models() -> Response:
        return json_response(await listing.running(models))

    @app.get("/api/version")
    async def show_ollama_version() -> Response:
        return json_response({"version": _API_VERSION, "moonlet": app.version})


async def _run(models: ServedModels, endpoint: _Endpoint, request: OllamaRunRequest) -> Response:
    name = await request.offered_name(models)
    if request.is_empty and request.keep_alive == 0:
        await models.unload_when_idle(name)
        return json_response(_without_input(request, "unload"))
    service = await models.service(name)
    if request.keep_alive is not None:
        service.residency.keep_alive = request.idle_seconds
    if request.is_empty:
        return json_response(_without_input(request, "load"))
    return await endpoint(service, request)


def _without_input(request: OllamaRunRequest, done_reason: str) -> Json:
    is_chat = isinstance(request, generation.OllamaChatRequest)
    nothing = {"message": {"role": "assistant", "content": ""}} if is_chat else {"response": ""}
    created_at = timestamp(time.time())
    return {"model": request.model, "created_at": created_at, **nothing, "done": True, "done_reason": done_reason}
