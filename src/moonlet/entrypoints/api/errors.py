"""Every failure as an HTTP status and a body in OpenAI's or Anthropic's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from moonlet.common.errors import EngineError, RequestError

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestError():
                return cls(400, str(error), error.field)
            case EngineError():
                return cls(500, str(error))
            case RecursionError():
                return cls(400, "The request is nested too deeply.")
            case HTTPException():
                return cls(error.status_code, error.detail)
        log.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request; its log has the cause.")

    def openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code or self.status}}

    def anthropic(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
        kind = kinds.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}
