"""The operator's routes, which add, replace, download and remove models while the server runs."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI
from pydantic import ConfigDict
from starlette.requests import Request
from starlette.responses import Response

from moonlet.common.errors import LoadError, RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.ollama.fields import NDJSON, OllamaModelRequest, json_line
from moonlet.entrypoints.api.operators import require_operator
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.several_models import SeveralModels
from moonlet.entrypoints.api.transport import EventStream, Json, answer, json_response
from moonlet.loading.download import download
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.other_apps.ollama import without_ollama_affixes

_PROGRESS_SECONDS = 0.5


class AddModelRequest(ApiObject):
    """The other fields are flags, as in an entry of a config file's `models`."""

    model_config = ConfigDict(extra="allow")

    model: str


class PullRequest(OllamaModelRequest):
    stream: bool = True
    insecure: Harmless = None  # it allows plain HTTP, and HTTPS is used all the same


def add_routes(app: FastAPI, models: ServedModels) -> None:
    options = models.shared.options

    def managed() -> SeveralModels:
        require_operator(models.shared, options.enable_model_management, "--enable-model-management")
        assert isinstance(models, SeveralModels)
        return models

    @app.post("/v1/models")
    async def add_model(request: Request) -> Response:
        several = managed()
        return await answer(request, AddModelRequest, options, lambda body: _add(several, body))

    @app.delete("/v1/models/{name:path}")
    async def remove_model(name: str) -> Response:
        several = managed()
        if not name:
            raise ApiError(400, "Name the model to remove, as in DELETE /v1/models/NAME.")
        await several.remove(name)
        return json_response({"id": name, "object": "model", "deleted": True})

    @app.post("/api/pull")
    async def pull_model(request: Request) -> Response:
        several = managed()
        return await answer(request, PullRequest, options, lambda body: _pull(several, body))

    @app.delete("/api/delete")
    async def delete_model(request: Request) -> Response:
        several = managed()
        return await answer(request, OllamaModelRequest, options, lambda body: _delete(several, body))


async def _add(models: SeveralModels, request: AddModelRequest) -> Response:
    try:
        return json_response(await models.add(models.read_entry(request.model_dump())))
    except LoadError as error:
        raise ApiError(400, str(error)) from None


async def _pull(models: SeveralModels, request: PullRequest) -> Response:
    hub_name = without_ollama_affixes(_required_name(request))
    try:
        settings = models.read_entry({"model": hub_name}).settings
        spec = await asyncio.to_thread(ModelSpec.of, settings)
    except LoadError as error:
        raise ApiError(
            400, f"{error} moonlet downloads from the Hugging Face Hub, not from Ollama's library."
        ) from None

    async def work() -> None:
        try:
            await asyncio.to_thread(download, spec)
            await models.offer_download(hub_name)
        except LoadError as error:
            raise ApiError(500, str(error)) from None

    # The task is not the request's, so a download that has begun is finished also if its client leaves.
    progress = _DownloadProgress(spec)
    downloading = models.in_background(work())
    if not request.stream:
        await asyncio.shield(downloading)
        return json_response({"status": "success"})
    return EventStream(_pull_events(downloading, progress), keep_alive=0, media_type=NDJSON)


class _DownloadProgress:
    """The Hub's client reports only to a terminal, so the growth of the repository's folder is measured."""

    def __init__(self, spec: ModelSpec) -> None:
        files = spec.checkpoint.files
        self._name = files.name
        self._total = sum(files.sizes[name] for name in files.to_download(spec.checkpoint.weight_files))
        self._blobs = files.folder.parent.parent / "blobs"
        self._at_start = _folder_bytes(self._blobs) if self._total else 0

    def status(self, done: bool) -> Json:
        grown = self._total if done or not self._total else _folder_bytes(self._blobs) - self._at_start
        completed = max(0, min(grown, self._total))
        return {"status": f"pulling {self._name}", "digest": self._name, "total": self._total, "completed": completed}


def _folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # a partial file is renamed when it is complete
            total += path.stat().st_size
    return total


async def _pull_events(downloading: asyncio.Task[None], progress: _DownloadProgress) -> AsyncGenerator[str, None]:
    while not downloading.done():
        yield json_line(progress.status(done=False))
        await asyncio.wait([downloading], timeout=_PROGRESS_SECONDS)
    try:
        downloading.result()
    except Exception as error:  # the status line has already gone out, so the stream must carry the error
        yield json_line(ApiError.of(error).ollama())
    else:
        yield json_line(progress.status(done=True)) + json_line({"status": "success"})


async def _delete(models: SeveralModels, request: OllamaModelRequest) -> Response:
    """As in Ollama, this deletes the files too. Only those that moonlet would download itself are ever deleted."""
    from moonlet.weights.on_disk import Disk  # a model in a folder starts without the Hub's client

    name = await request.offered_name(models) or _required_name(request)
    config = (await models.description(name)).settings.model
    keeps_files = f"DELETE /v1/models/{name} stops serving it and leaves the files"
    if len(models.names_using(config.model)) > 1:
        raise RequestError(f"shares its files with another of this server's models. {keeps_files}", "model")
    try:
        on_disk = await asyncio.to_thread(
            lambda: Disk(config.download_dir, config.weight_cache_dir).named(config.model)
        )
    except LoadError:
        on_disk = None
    if on_disk is None or on_disk.download is None:
        raise RequestError(
            f"is not in the Hugging Face cache, so it is not moonlet's to delete. {keeps_files}", "model"
        )

    model = await models.remove(name)
    while model.waiting or model.state != "unloaded":
        await asyncio.sleep(_PROGRESS_SECONDS / 10)
    await asyncio.to_thread(on_disk.remove)
    models.forget_removal(model)
    return Response()


def _required_name(request: OllamaModelRequest) -> str:
    if not request.model:
        raise RequestError("is required", "model")
    return request.model
