"""`moonlet ps`."""

import os
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.commands import PsOptions
from moonlet.entrypoints.cli.table import table
from moonlet.weights.units import size

_FOR_EVER = timedelta(days=20 * 365)


def run(options: PsOptions) -> None:
    url = options.url if "://" in options.url else f"http://{options.url}"
    url = url.rstrip("/").removesuffix("/v1")
    key = options.api_key or os.environ.get("OPENAI_API_KEY")
    try:
        # The environment's proxy is not used, because the server is usually on this machine.
        response = httpx.get(
            f"{url}/api/ps", headers={"Authorization": f"Bearer {key}"} if key else {}, trust_env=False
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MoonletError(f"No server answers at {url} ({error}); start one, or give its address.") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise MoonletError(f"The server at {url} needs its key; give it with --api-key.")
    try:
        rows = [_row(model) for model in response.json()["models"]]
    except (ValueError, KeyError, TypeError):
        raise MoonletError(f"{url} answered with status {response.status_code} and no list of models.") from None
    print(table([["Model", "Memory", "Device", "Context", "Stays"], *rows]) if rows else "No model is loaded.")


def _row(model: dict[str, Any]) -> list[str]:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    stays = "while there is room" if left > _FOR_EVER else f"{max(0, left.total_seconds()):.0f} s"
    device = "GPU" if model["size_vram"] else "CPU"
    return [model["name"], size(model["size"]), device, f"{model['context_length']:,}", stays]
