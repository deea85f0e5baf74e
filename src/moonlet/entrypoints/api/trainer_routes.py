"""The routes by which a trainer pauses a model, puts it to sleep and gives it new weights. They are vLLM's."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Parsed, Unsupported, parse
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.model_changes import PrintableText, change_model
from moonlet.entrypoints.api.operators import require_opt_in
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.server_info import server_info
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import answer, error_response, json_response

Handler = Callable[[Service, Request], Awaitable[Response]]

_NO_TRANSFER = (
    "vLLM's packed weight transfer over NCCL or CUDA IPC is not supported; save the weights and send their folder "
    "to /update_weights as weight_dir, or train an adapter and send it to /v1/load_lora_adapter"
)
_TRANSFER_PATHS = ("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update", "/init_broadcaster")

# A version goes into a header.
WeightVersion = Annotated[str, Field(max_length=200, pattern=r"^[!-~]([ -~]*[!-~])?$")]


class PauseQuery(ApiObject):
    mode: str = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's older spelling of the mode "wait"
    clear_cache: bool = True


class SleepQuery(ApiObject):
    level: int = 1
    mode: str = "abort"


class WorldSizeQuery(ApiObject):
    include_dp: bool = True


class UpdateWeightsRequest(ApiObject):
    update_info: Annotated[Any, Unsupported(_NO_TRANSFER, None)] = None
    weight_dir: PrintableText
    weight_version: WeightVersion | None = None


class UpdateVersionRequest(ApiObject):
    new_version: WeightVersion


async def _pause(service: Service, request: Request) -> Response:
    query = _query(PauseQuery, request)
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    await change_model(service, partial(service.engine.control.pause, mode, query.clear_cache))
    return json_response({"status": "paused"})


async def _resume(service: Service, request: Request) -> Response:
    await change_model(service, service.engine.control.resume)
    return json_response({"status": "resumed"})


async def _is_paused(service: Service, request: Request) -> Response:
    return json_response({"is_paused": service.engine.control.is_paused})


async def _sleep(service: Service, request: Request) -> Response:
    query = _query(SleepQuery, request)
    await change_model(service, partial(service.engine.control.sleep, query.level, query.mode))
    return Response()


async def _wake_up(service: Service, request: Request) -> Response:
    await change_model(service, partial(service.engine.control.wake_up, request.query_params.getlist("tags")))
    return Response()


async def _is_sleeping(service: Service, request: Request) -> Response:
    return json_response({"is_sleeping": service.engine.control.is_sleeping})


async def _update_weights(service: Service, request: Request) -> Response:
    async def update(body: UpdateWeightsRequest) -> Response:
        control = service.engine.control
        await change_model(service, partial(control.update_from_folder, body.weight_dir, body.weight_version))
        return json_response({"status": "ok", "weight_version": control.weight_version})

    return await answer(request, UpdateWeightsRequest, service.options, update)


async def _update_weight_version(service: Service, request: Request) -> Response:
    async def update(body: UpdateVersionRequest) -> Response:
        await change_model(service, partial(service.engine.control.rename_version, body.new_version))
        return json_response({"success": True, "new_version": body.new_version})

    return await answer(request, UpdateVersionRequest, service.options, update)


async def _weight_info(service: Service, request: Request) -> Response:
    return json_response({"weight_version": service.engine.control.weight_version})


async def _world_size(service: Service, request: Request) -> Response:
    parallel = service.engine.settings.parallel
    engines = parallel.data_parallel_size if _query(WorldSizeQuery, request).include_dp else 1
    return json_response({"world_size": engines * parallel.ranks})


async def _server_info(service: Service, request: Request) -> Response:
    config_format = request.query_params.get("config_format", "text")
    if config_format not in ("text", "json"):
        raise RequestError("must be text or json", "config_format")
    config = server_info(service)
    return json_response({"vllm_config": config if config_format == "json" else repr(config)})


async def _refuse_transfer(service: Service, request: Request) -> Response:
    raise ApiError(400, f"{_NO_TRANSFER}.")


_ROUTES: dict[str, tuple[str, Handler]] = {
    "/pause": ("POST", _pause),
    "/resume": ("POST", _resume),
    "/is_paused": ("GET", _is_paused),
    "/sleep": ("POST", _sleep),
    "/wake_up": ("POST", _wake_up),
    "/is_sleeping": ("GET", _is_sleeping),
    "/update_weights": ("POST", _update_weights),
    "/update_weight_version": ("POST", _update_weight_version),
    "/weight_info": ("GET", _weight_info),
    "/get_world_size": ("GET", _world_size),
    "/server_info": ("GET", _server_info),
} | dict.fromkeys(_TRANSFER_PATHS, ("POST", _refuse_transfer))


def add_routes(app: FastAPI, models: ServedModels) -> None:
    """On a server with several models, the query's `model` says which one is meant."""
    enabled = models.shared.options.server_dev_mode

    def route_of(handle: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            require_opt_in(models.shared, enabled, "VLLM_SERVER_DEV_MODE=1")
            try:
                return await handle(await models.service(request.query_params.get("model")), request)
            except Exception as error:
                return error_response(request.scope["path"], error)

        return route

    for path, (method, handle) in _ROUTES.items():
        shown = enabled and path not in _TRANSFER_PATHS
        app.add_api_route(path, route_of(handle), methods=[method], name=path[1:], include_in_schema=shown)


def _query(model: type[Parsed], request: Request) -> Parsed:
    return parse(model, dict(request.query_params), "query")
