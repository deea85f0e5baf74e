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

Handler = Callable[[ServedModels, Request], Awaitable[Response]]
ChangeHandler = Callable[[Service, Request], Awaitable[Response]]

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


async def _is_paused(models: ServedModels, request: Request) -> Response:
    state = await models.control_state(_model_name(request))
    return json_response({"is_paused": state.is_paused})


async def _sleep(service: Service, request: Request) -> Response:
    query = _query(SleepQuery, request)
    await change_model(service, partial(service.engine.control.sleep, query.level, query.mode))
    return Response()


async def _wake_up(service: Service, request: Request) -> Response:
    await change_model(service, partial(service.engine.control.wake_up, request.query_params.getlist("tags")))
    return Response()


async def _is_sleeping(models: ServedModels, request: Request) -> Response:
    state = await models.control_state(_model_name(request))
    return json_response({"is_sleeping": bool(state.asleep)})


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


async def _weight_info(models: ServedModels, request: Request) -> Response:
    state = await models.control_state(_model_name(request))
    return json_response({"weight_version": state.weight_version})


async def _world_size(models: ServedModels, request: Request) -> Response:
    description = await models.description(_model_name(request))
    parallel = description.settings.parallel
    engines = parallel.data_parallel_size if _query(WorldSizeQuery, request).include_dp else 1
    return json_response({"world_size": engines * parallel.ranks})


async def _server_info(models: ServedModels, request: Request) -> Response:
    config_format = request.query_params.get("config_format", "text")
    if config_format not in ("text", "json"):
        raise RequestError("must be text or json", "config_format")
    service = await models.service_if_loaded(_model_name(request))
    if service is None:
        raise ApiError(409, "The model is not loaded, and a GET loads none. Any POST that names it does.", "model")
    config = server_info(service)
    return json_response({"vllm_config": config if config_format == "json" else repr(config)})


async def _refuse_transfer(service: Service, request: Request) -> Response:
    raise ApiError(400, f"{_NO_TRANSFER}.")


# These read, and load no model.
_GETS: dict[str, Handler] = {
    "/is_paused": _is_paused,
    "/is_sleeping": _is_sleeping,
    "/weight_info": _weight_info,
    "/get_world_size": _world_size,
    "/server_info": _server_info,
}
_POSTS: dict[str, ChangeHandler] = {
    "/pause": _pause,
    "/resume": _resume,
    "/sleep": _sleep,
    "/wake_up": _wake_up,
    "/update_weights": _update_weights,
    "/update_weight_version": _update_weight_version,
} | dict.fromkeys(_TRANSFER_PATHS, _refuse_transfer)


def add_routes(app: FastAPI, models: ServedModels) -> None:
    enabled = models.shared.options.server_dev_mode

    def add_route(method: str, path: str, handle: Handler) -> None:
        async def route(request: Request) -> Response:
            require_opt_in(models.shared, enabled, "VLLM_SERVER_DEV_MODE=1")
            try:
                return await handle(models, request)
            except Exception as error:
                return error_response(request.scope["path"], error)

        shown = enabled and path not in _TRANSFER_PATHS
        app.add_api_route(path, route, methods=[method], name=path[1:], include_in_schema=shown)

    for path, read in _GETS.items():
        add_route("GET", path, read)
    for path, change in _POSTS.items():
        add_route("POST", path, partial(_with_loaded_model, change))


async def _with_loaded_model(change: ChangeHandler, models: ServedModels, request: Request) -> Response:
    return await change(await models.service(_model_name(request)), request)


def _model_name(request: Request) -> str | None:
    """On a server with several models, the query says which one is meant."""
    return request.query_params.get("model")


def _query(model: type[Parsed], request: Request) -> Parsed:
    return parse(model, dict(request.query_params), "query")
