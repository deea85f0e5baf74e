"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from moonlet.api import playground
from moonlet.api.audio import speech
from moonlet.api.dialects import anthropic, chat, completions, responses, tokens, transcriptions
from moonlet.api.dialects.fields import ModelRequest
from moonlet.api.errors import ApiError
from moonlet.api.gate import Gate
from moonlet.api.realtime.route import Realtime
from moonlet.api.service import Service
from moonlet.api.transport import Json, answer, error_response, json_response
from moonlet.chat.schemas import rewritten

Endpoint = Callable[[Service, Any], Awaitable[Response]]

_POSTS: dict[str, tuple[type[ModelRequest], Endpoint]] = {
    "/v1/chat/completions": (chat.ChatRequest, chat.create),
    "/v1/completions": (completions.CompletionRequest, completions.create),
    "/v1/responses": (responses.ResponsesRequest, responses.create),
    "/v1/messages": (anthropic.MessagesRequest, anthropic.create),
    "/v1/messages/count_tokens": (anthropic.MessagesRequest, anthropic.count_tokens),
    "/v1/audio/transcriptions": (transcriptions.TranscriptionRequest, transcriptions.create),
    "/v1/audio/translations": (transcriptions.TranslationRequest, transcriptions.create),
    "/v1/audio/speech": (speech.SpeechRequest, speech.create),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}


def create_app(service: Service) -> FastAPI:
    engine, options, started = service.engine, service.options, int(time.time())
    lifespan = partial(_lifespan, options.max_open_requests)
    app = FastAPI(title="moonlet", version=version("moonlet"), docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(request.url.path, error))
    app.add_middleware(Gate, options, service.budget)
    app.add_middleware(  # outermost, since a browser's preflight carries no key
        CORSMiddleware,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )

    for path, (schema, endpoint) in _POSTS.items():
        media_type = "multipart/form-data" if "file" in schema.model_fields else "application/json"
        body = {"required": True, "content": {media_type: {"schema": _inlined(schema.model_json_schema())}}}
        app.post(path, openapi_extra={"requestBody": body})(_route(service, schema, endpoint))

    app.add_api_websocket_route("/v1/realtime", Realtime(service).serve)

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        return error_response("/health", ApiError(503, str(engine.stopped))) if engine.stopped else Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "moonlet", "root": engine.settings.model}
        card |= {"max_model_len": engine.memory.context_length, "capabilities": engine.capabilities}
        return json_response({"object": "list", "data": [{"id": name, **card} for name in service.names]})

    for path in playground.FILES:
        app.router.add_route(path, lambda request: playground.respond(request.scope["path"]), include_in_schema=False)

    return app


@asynccontextmanager
async def _lifespan(requests: int, app: FastAPI) -> AsyncIterator[None]:
    # Threads wait for memory and for media URLs. With fewer than requests, the one that would make room could get none.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * requests, "moonlet-prepare"))
    yield


def _inlined(schema: Json) -> Json:
    """A schema without references, which in an OpenAPI document would start from the wrong root."""
    definitions = schema.pop("$defs", {})
    return rewritten(schema, lambda part: definitions[part["$ref"].split("/")[-1]] if "$ref" in part else part)


def _route(
    service: Service, schema: type[ModelRequest], endpoint: Endpoint
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request_id: str | None, body: ModelRequest) -> Response:
        service.check_model(body.model)
        body.request_id = request_id or body.request_id
        return await endpoint(service, body)

    async def route(request: Request) -> Response:
        return await answer(request, schema, service.options, partial(handle, request.headers.get("x-request-id")))

    return route
