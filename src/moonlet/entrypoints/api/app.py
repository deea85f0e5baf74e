"""Builds the application: its routes, and the middleware that every request passes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, WebSocket
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from moonlet.common.errors import ContextLengthError, MoonletError
from moonlet.entrypoints.api import adapter_routes, codex, management, playground, status, trainer_routes
from moonlet.entrypoints.api.audio import speech
from moonlet.entrypoints.api.dialects import anthropic, chat, completions, generate, responses, tokens, transcriptions
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.gate import Gate, OriginGate
from moonlet.entrypoints.api.nearest_route import unknown_route
from moonlet.entrypoints.api.observer import Observer
from moonlet.entrypoints.api.ollama import routes as ollama
from moonlet.entrypoints.api.openapi import describe_bodies
from moonlet.entrypoints.api.pooling import routes as pooling
from moonlet.entrypoints.api.served_models import ServedModels, SingleModel
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.traces import Traces
from moonlet.entrypoints.api.transport import answer, error_response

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
    "/inference/v1/generate": (generate.GenerateRequest, generate.create),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
    **pooling.POSTS,
}


def create_app(service: Service) -> FastAPI:
    """Return the application that serves one model."""
    return build_app(SingleModel(service))


def build_app(models: ServedModels) -> FastAPI:
    options = models.shared.options
    traces = Traces(options.otlp_traces_endpoint, models.default_label) if options.otlp_traces_endpoint else None
    app = FastAPI(
        title="moonlet",
        version=version("moonlet"),
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        docs_url=None,
        redoc_url=None,
        lifespan=partial(_lifespan, models, traces),
        # FastAPI's own spans hold whole paths, and so the ids that open stored responses.
        telemetry={"tracing": False, "logs": False},
    )
    for kind in HTTPException, ApiError, MoonletError:
        app.add_exception_handler(kind, _error_page)

    # A request passes these from the last to the first.
    app.add_middleware(Gate, models.shared)
    app.add_middleware(OriginGate, options)
    app.add_middleware(Observer, models, traces)
    prefix = (options.root_path or "").strip("/")
    if prefix:
        app.servers = [{"url": f"/{prefix}"}]
        app.add_middleware(_without_prefix, f"/{prefix}")

    for path, (schema, endpoint) in _POSTS.items():
        app.post(path)(_post_route(models, schema, endpoint))
    describe_bodies(app, {path: schema for path, (schema, _) in _POSTS.items()} | ollama.BODIES)
    ollama.add_routes(app, models)
    management.add_routes(app, models)
    _add_realtime_route(app, models)
    status.add_routes(app, models)
    adapter_routes.add_routes(app, models)
    trainer_routes.add_routes(app, models)
    _add_stored_response_routes(app, models)
    for path in playground.FILES:
        app.router.add_route(path, lambda request: playground.respond(request.scope["path"]), include_in_schema=False)
    return app


async def _error_page(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code in (404, 405):  # only the router raises these
        response = error_response(path, unknown_route(request.app.routes, request.method, path))
        response.headers.update(error.headers or {})
        return response
    return error_response(path, error)


def _post_route(
    models: ServedModels, schema: type[ModelRequest], endpoint: Endpoint
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request: Request, body: ModelRequest) -> Response:
        is_audio = request.scope["path"].startswith("/v1/audio/")
        service = await (models.audio_service if is_audio else models.service)(body.model)
        body.request_id = request.headers.get("x-request-id") or body.request_id
        try:
            return await endpoint(service, body)
        except ContextLengthError as error:
            if codex.is_streaming(request, body):
                return codex.failed_stream(ApiError.of(error), body.new_id("resp_"), service.names[0])
            raise

    async def route(request: Request) -> Response:
        return await answer(request, schema, models.shared.options, partial(handle, request))

    return route


def _add_realtime_route(app: FastAPI, models: ServedModels) -> None:
    @cache
    def realtime() -> Callable[[WebSocket], Awaitable[None]]:
        from moonlet.entrypoints.api.realtime.route import Realtime  # imported on first use, for a quick start

        return Realtime(models).serve

    @app.websocket("/v1/realtime")
    async def talk(websocket: WebSocket) -> None:
        await realtime()(websocket)

    @app.websocket("/{path:path}")
    async def refuse(websocket: WebSocket) -> None:
        error = ApiError(404, "There is no WebSocket at this path; the Realtime API is at /v1/realtime.")
        await websocket.send_denial_response(error_response(websocket.url.path, error))


def _add_stored_response_routes(app: FastAPI, models: ServedModels) -> None:
    @app.get("/v1/responses/{id:path}")
    async def retrieve_response(id: str, request: Request) -> Response:
        return await responses.retrieve(models.shared.responses, id, request.query_params)

    @app.delete("/v1/responses/{id:path}")
    async def delete_response(id: str, request: Request) -> Response:
        return await responses.delete(models.shared.responses, id, request.query_params)


def _without_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """Some proxies take their prefix off a path and some leave it, so both forms are served."""

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return stripped


@asynccontextmanager
async def _lifespan(models: ServedModels, traces: Traces | None, app: FastAPI) -> AsyncIterator[None]:
    # Threads block while they wait for memory or for a media URL. With fewer threads than requests, the request that
    # would free the memory might never get one.
    executor = ThreadPoolExecutor(2 * models.shared.options.max_open_requests, "moonlet-prepare")
    asyncio.get_running_loop().set_default_executor(executor)
    async with models.running():
        yield
    if traces:
        await asyncio.to_thread(traces.close)
