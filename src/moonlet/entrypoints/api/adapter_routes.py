"""The routes that load and unload LoRA adapters while the server runs."""

from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import PlainTextResponse, Response

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.model_changes import PrintableText, change_model
from moonlet.entrypoints.api.openapi import describe_bodies
from moonlet.entrypoints.api.operators import require_opt_in
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.transport import answer

_OPT_IN = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


class UnloadAdapterRequest(ApiObject):
    lora_name: PrintableText
    lora_int_id: Harmless = None


class LoadAdapterRequest(ApiObject):
    lora_name: PrintableText
    lora_path: PrintableText
    load_inplace: bool = False
    model: str | None = None  # the base, on a server with several models
    is_3d_lora_weight: Harmless = None  # The file itself shows whether its experts are stacked.


def add_routes(app: FastAPI, models: ServedModels) -> None:
    options = models.shared.options
    check_operator = partial(require_opt_in, models.shared, options.allow_runtime_lora_updating, _OPT_IN)

    async def load(body: LoadAdapterRequest, replace: bool = False) -> Response:
        service = await models.service(body.model)
        name = body.lora_name
        taken = {card["id"] for card in await models.cards()}.difference(service.engine.adapters.names)
        if name in taken:
            raise RequestError(f"{name[:200]!r} is the name of another model", "lora_name")
        replaces = replace or body.load_inplace
        await change_model(service, partial(service.engine.adapters.load, name, body.lora_path, replaces))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(body: UnloadAdapterRequest) -> Response:
        name = body.lora_name
        if not any(card["id"] == name and card["parent"] for card in await models.cards()):
            raise ApiError(404, f"There is no adapter named {name[:200]!r}.", "lora_name", "model_not_found")
        service = await models.service(name)
        await change_model(service, partial(service.engine.adapters.unload, name))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    shown = options.allow_runtime_lora_updating

    @app.post("/v1/load_lora_adapter", include_in_schema=shown)
    async def load_lora_adapter(request: Request) -> Response:
        check_operator()
        return await answer(request, LoadAdapterRequest, options, load)

    @app.post("/load_lora_adapter", include_in_schema=False)
    async def replace_lora_adapter(request: Request) -> Response:
        """prime-rl sends each step's adapter here, under one name."""
        check_operator()
        return await answer(request, LoadAdapterRequest, options, partial(load, replace=True))

    @app.post("/v1/unload_lora_adapter", include_in_schema=shown)
    async def unload_lora_adapter(request: Request) -> Response:
        check_operator()
        return await answer(request, UnloadAdapterRequest, options, unload)

    if shown:
        describe_bodies(
            app, {"/v1/load_lora_adapter": LoadAdapterRequest, "/v1/unload_lora_adapter": UnloadAdapterRequest}
        )
