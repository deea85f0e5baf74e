"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from moonlet.api.dialects import anthropic, chat, completions, responses, tokens, transcriptions
from moonlet.api.dialects.fields import ModelRequest
from moonlet.api.errors import ApiError
from moonlet.api.gate import Gate
from moonlet.api.service import Service
from moonlet.api.transport import answer, error_response, json_response

Endpoint = Callable[[Service, Any], Awaitable[Response]]

_POSTS: dict[str, tuple[type[ModelRequest], Endpoint]] = {
    "/v1/chat/completions": (chat.ChatRequest, chat.create),
    "/v1/completions": (completions.CompletionRequest, completions.create),
    "/v1/responses": (responses.ResponsesRequest, responses.create),
    "/v1/messages": (anthropic.MessagesRequest, anthropic.create),
    "/v1/messages/count_tokens": (anthropic.MessagesRequest, anthropic.count_tokens),
    "/v1/audio/transcriptions": (transcriptions.TranscriptionRequest, transcriptions.create),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}


def create_app(service: Service, keys: Sequence[str] = (), **cors: Any) -> FastAPI:
    """`cors` are the options of Starlette's middleware."""
    app = FastAPI(title="moonlet", version=version("moonlet"), docs_url=None, redoc_url=None)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(request.url.path, error))
    app.add_middleware(Gate, keys)
    app.add_middleware(CORSMiddleware, **cors)  # outermost, since a browser's preflight carries no key
    engine, started = service.engine, int(time.time())

    for path, (schema, endpoint) in _POSTS.items():
        app.post(path)(_route(service, schema, endpoint))

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        return Response() if engine.alive else error_response("/health", ApiError(503, "The engine has stopped."))

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "moonlet", "root": engine.settings.model}
        cards = [{"id": name, **card, "max_model_len": engine.memory.context_length} for name in service.names]
        return json_response({"object": "list", "data": cards})

    return app


def _route(
    service: Service, schema: type[ModelRequest], endpoint: Endpoint
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request_id: str | None, body: ModelRequest) -> Response:
        service.check_model(body.model)
        body.request_id = request_id or body.request_id
        return await endpoint(service, body)

    async def route(request: Request) -> Response:
        return await answer(request, schema, partial(handle, request.headers.get("x-request-id")))

    return route
