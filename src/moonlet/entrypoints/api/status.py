"""The routes that describe and manage the server."""

import time

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, error_response, json_response


def add_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    started = int(time.time())

    def model_card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "moonlet",
            "root": engine.settings.model.model,
            "max_model_len": engine.memory.context_length,
            "capabilities": engine.capabilities,
        }

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        if engine.stopped:
            return error_response("/health", ApiError(503, str(engine.stopped)))
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": service.load})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(name) for name in service.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(model_card(name)) if name else await models()

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        prompter = engine.prompter
        info = {"tokenizer_class": type(engine.tokenizer).__name__, "model_max_length": engine.memory.context_length}
        return json_response({**prompter.token_names, **info, "chat_template": prompter.template_source})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        external = request.query_params.get("reset_external", "").lower() in ("true", "1")
        service.reset_prefix_cache(external)
        return json_response({"success": True})
