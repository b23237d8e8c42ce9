"""Failures, in OpenAI's form."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

from nybble._errors import InternalError, ParameterError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_PARAMETERS = {"schema": "response_format", "variables": "chat_template_kwargs"}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, parameter: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code

    @classmethod
    def of(cls, error: BaseException) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ParameterError):
            parameter = _PARAMETERS.get(error.parameter, error.parameter)
            return cls(400, f"{parameter}: {error.reason}", parameter, error.code)
        return cls(503 if isinstance(error, (InternalError, MemoryError)) else 500, str(error))

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}
        return {"error": error}

    @property
    def response(self) -> Response:
        headers = _HEADERS.get(self.status)
        return Response(json.dumps(self.body), self.status, headers, "application/json")
