"""The routes that describe and manage the server."""

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from moonlet.entrypoints.api.cache_reset import reset_prefix_cache
from moonlet.entrypoints.api.description import describe_tokenizer
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.transport import error_response, json_response


def add_routes(app: FastAPI, models: ServedModels) -> None:
    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        if models.stopped:
            return error_response("/health", ApiError(503, str(models.stopped)))
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await models.shared.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": await models.shared.server_load()})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": await models.cards()})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(await models.card(name)) if name else await list_models()

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        name = request.query_params.get("model", "")
        card = await models.card(name)
        service = await models.service_if_loaded(name)
        if service:
            info = describe_tokenizer(service.engine.prompter)
        else:
            description = await models.description(name)
            info = (await description.abilities()).tokenizer_info
        return json_response(info | {"model_max_length": card["max_model_len"]})

    @app.post("/reset_prefix_cache", name="reset_prefix_cache")
    async def reset(request: Request) -> Response:
        external = request.query_params.get("reset_external", "").lower() in ("true", "1")
        await reset_prefix_cache(models, request.query_params.get("model"), external)
        return json_response({"success": True})
