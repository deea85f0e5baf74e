"""What the routes that change a running model have in common."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from moonlet.common.errors import LoadError, RequestError
from moonlet.entrypoints.api.service import Service

# Names go into logs, and a path to the operating system, so neither may hold a control character.
PrintableText = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f\x7f]+$")]


async def change_model(service: Service, change: Callable[[], object]) -> None:
    """Make the change off the event loop. The model then stays in memory for as long as it differs from a new load."""

    def run() -> None:
        try:
            change()
        finally:
            service.residency.pinned = service.engine.has_changed

    service.residency.pinned = True  # The change goes on if its client leaves.
    try:
        await asyncio.to_thread(run)
    except LoadError as error:
        raise RequestError(str(error)) from None
