"""Write answers as JSON, and refusals in the form of OpenAI's errors."""

import traceback
from typing import Any

from fastapi import Response

from asr.support.errors import InputError, RunError
from asr.support.files import as_bytes, as_json
from asr.support.log import log

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """The message tells the client what is wrong and what to do. `param` names its field."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception, param: str | None = None) -> "Refusal":
        """Convert any error. The details of an unexpected one go to the log alone."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(400, str(error), param)
        if isinstance(error, RunError):
            return cls(500, str(error))
        log.error(f"A request has failed:\n{''.join(traceback.format_exception(error))}")
        return cls(500, "The server has failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        response = json_response(self.body(), self.status)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if self.status == 429:
            response.headers["Retry-After"] = "1"
        return response


def json_response(value: Any, status: int = 200) -> Response:
    return Response(as_bytes(as_json(value)), status, media_type="application/json")
