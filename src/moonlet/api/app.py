"""The routes."""

import time
from functools import partial

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from moonlet.api import chat
from moonlet.api.errors import ApiError
from moonlet.api.service import Service
from moonlet.api.transport import answer, error_response, json_response


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="moonlet", docs_url=None, redoc_url=None)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    engine, started = service.engine, int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return Response() if engine.alive else error_response(ApiError(503, "The engine has stopped."))

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "moonlet", "root": engine.settings.model}
        cards = [{"id": name, **card, "max_model_len": engine.memory.context_length} for name in service.names]
        return json_response({"object": "list", "data": cards})

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat.ChatRequest, partial(chat.create, service))

    return app
