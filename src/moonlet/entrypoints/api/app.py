"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, WebSocket
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from moonlet.entrypoints.api import playground, status
from moonlet.entrypoints.api.audio import speech
from moonlet.entrypoints.api.dialects import anthropic, chat, completions, responses, tokens, transcriptions
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.gate import Gate
from moonlet.entrypoints.api.observer import Observer
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.traces import Traces
from moonlet.entrypoints.api.transport import Json, answer, error_response
from moonlet.inputs.chat.schemas import rewritten

Endpoint = Callable[[Service, Any], Awaitable[Response]]

_POSTS: dict[str, tuple[type[ModelRequest], Endpoint]] = {
    "/v1/chat/completions": (chat.ChatRequest, chat.create),
    "/v1/completions": (completions.CompletionRequest, completions.create),
    "/v1/responses": (responses.ResponsesRequest, responses.create),
    "/v1/responses/input_tokens": (responses.ResponsesRequest, responses.count_tokens),
    "/v1/messages": (anthropic.MessagesRequest, anthropic.create),
    "/v1/messages/count_tokens": (anthropic.MessagesRequest, anthropic.count_tokens),
    "/v1/audio/transcriptions": (transcriptions.TranscriptionRequest, transcriptions.create),
    "/v1/audio/translations": (transcriptions.TranslationRequest, transcriptions.create),
    "/v1/audio/speech": (speech.SpeechRequest, speech.create),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}


def create_app(service: Service) -> FastAPI:
    options = service.options
    traces = Traces(options.otlp_traces_endpoint, service.names[0]) if options.otlp_traces_endpoint else None
    lifespan = partial(_lifespan, options.max_open_requests, traces)
    app = FastAPI(title="moonlet", version=version("moonlet"), docs_url=None, redoc_url=None, lifespan=lifespan)
    for kind in HTTPException, ApiError:
        app.add_exception_handler(kind, lambda request, error: error_response(request.url.path, error))
    app.add_middleware(Gate, options, service.budget)
    app.add_middleware(  # before the gate, since a browser's preflight carries no key
        CORSMiddleware,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    app.add_middleware(Observer, service, traces)
    if prefix := (options.root_path or "").strip("/"):
        app.servers = [{"url": f"/{prefix}"}]
        app.add_middleware(_without_prefix, f"/{prefix}")

    for path, (schema, endpoint) in _POSTS.items():
        app.post(path)(_route(service, schema, endpoint))
    app.openapi = cache(partial(_with_bodies, app.openapi))  # type: ignore[method-assign]

    @cache
    def realtime() -> Callable[[WebSocket], Awaitable[None]]:
        from moonlet.entrypoints.api.realtime.route import Realtime  # on first use, for a quick start

        return Realtime(service).serve

    @app.websocket("/v1/realtime")
    async def talk(websocket: WebSocket) -> None:
        await realtime()(websocket)

    status.add_routes(app, service)

    @app.get("/v1/responses/{id:path}")
    async def retrieve_response(id: str, request: Request) -> Response:
        return await responses.retrieve(service, id, request.query_params)

    @app.delete("/v1/responses/{id:path}")
    async def delete_response(id: str, request: Request) -> Response:
        return responses.delete(service, id, request.query_params)

    for path in playground.FILES:
        app.router.add_route(path, lambda request: playground.respond(request.scope["path"]), include_in_schema=False)

    return app


def _without_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """Some proxies take their prefix off a path, and some leave it."""

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return stripped


@asynccontextmanager
async def _lifespan(requests: int, traces: Traces | None, app: FastAPI) -> AsyncIterator[None]:
    # Threads wait for memory and for media URLs. With fewer than requests, the one that would make room could get none.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * requests, "moonlet-prepare"))
    yield
    if traces:
        await asyncio.to_thread(traces.close)


def _with_bodies(describe: Callable[[], Json]) -> Json:
    """The routes read their bodies themselves, so FastAPI does not know them."""
    document = describe()
    for path, (schema, _) in _POSTS.items():
        media_type = "multipart/form-data" if "file" in schema.model_fields else "application/json"
        content = {media_type: {"schema": _inlined(schema.model_json_schema())}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document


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
