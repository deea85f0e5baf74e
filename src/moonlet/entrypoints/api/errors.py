"""Turns every failure into an HTTP status and a body in OpenAI's, Anthropic's or Ollama's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from moonlet.common.errors import ContextLengthError, EngineError, LoadError, RequestError
from moonlet.entrypoints.api.record import current_record

log = logging.getLogger(__name__)

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

# The engine calls every conversation `messages`. These routes have another name for it, or none.
_PROMPT_PARAMS = {
    "/v1/completions": "prompt",
    "/inference/v1/generate": "token_ids",
    "/v1/responses": "input",
    "/v1/responses/input_tokens": "input",
    "/v1/audio/speech": "input",
    "/v1/audio/transcriptions": "file",
    "/v1/audio/translations": "file",
    "/v1/realtime": None,
    "/api/generate": "prompt",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field
        self.code = code
        self.anthropic_message = message
        self.log_message = message

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestError():
                return _bad_request(error)
            case EngineError() | LoadError():
                return cls(500, str(error))
            case RecursionError():
                return cls(400, "The request is nested too deeply.")
            case HTTPException():
                return cls(error.status_code, error.detail)
        log.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request; its log has the cause.")

    def openai(self) -> dict[str, Any]:
        """OpenAI's SDKs type `code` as a string or null, and those of typed languages cannot read a number there."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def anthropic(self) -> dict[str, Any]:
        default_kind = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, default_kind)
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message}}


def _bad_request(error: RequestError) -> ApiError:
    if error.field == "messages":
        error = error.with_field(_PROMPT_PARAMS.get(current_record().path, "messages"))
    failure = ApiError(400, str(error), error.field)
    failure.log_message = str(RequestError(error.reason, error.field))
    if isinstance(error, ContextLengthError):
        failure.code = CONTEXT_LENGTH_EXCEEDED
        failure.anthropic_message = _anthropic_context_message(error)
    return failure


def _anthropic_context_message(error: ContextLengthError) -> str:
    """Claude Code reads the two numbers from this wording, to decide how much of its history to drop."""
    maximum = error.context_length
    if error.prompt_tokens == maximum:
        maximum -= 1  # the prompt fits, but leaves no room for the reply's first token
    return f"prompt is too long: {error.prompt_tokens} tokens > {maximum} maximum"
