"""The routes that describe and manage the server."""

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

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
        return Response(models.shared.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": models.shared.load})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": await models.cards()})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(await models.card(name)) if name else await list_models()

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        # This loads no weights, because any web page can have a browser send a GET, and without an Origin header.
        name = request.query_params.get("model", "")
        card = await models.card(name)
        description = await models.description(name)
        loaded = [model.service for model in models.loaded_models() if model.description is description]
        if loaded:
            info = describe_tokenizer(loaded[0].engine.prompter)
        else:
            info = (await description.abilities()).tokenizer_info
        return json_response(info | {"model_max_length": card["max_model_len"]})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        external = request.query_params.get("reset_external", "").lower() in ("true", "1")
        name = request.query_params.get("model")
        for service in [await models.service(name)] if name else models.loaded:
            service.reset_prefix_cache(external)
        return json_response({"success": True})
