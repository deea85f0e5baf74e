"""Tells Codex of a full context in the one form that it recognises.

Codex shortens its history only after a `response.failed` event with the code `context_length_exceeded`. An HTTP 400
with that code just ends its turn. Other clients expect the 400, for which their SDKs raise a typed error.
"""

import time

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.transport import Json, event


def is_streaming(request: Request, body: BaseModel) -> bool:
    """Codex names the program that it runs in, in the `originator` header of every request."""
    is_responses_stream = request.scope["path"] == "/v1/responses" and getattr(body, "stream", False)
    return is_responses_stream and "originator" in request.headers


def failed_stream(error: ApiError, response_id: str, model: str) -> Response:
    current_record().error = error.log_message
    response = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model, "output": []}
    failure = {"code": error.code, "message": error.message}
    states: dict[str, Json] = {
        "response.created": {"status": "in_progress"},
        "response.failed": {"status": "failed", "error": failure},
    }
    events = [
        event({"type": kind, "sequence_number": number, "response": response | state}, kind)
        for number, (kind, state) in enumerate(states.items())
    ]
    return Response("".join(events), media_type="text/event-stream")
