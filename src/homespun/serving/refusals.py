"""The server's limits, and its errors in the form that each kind of client reads."""

import logging
import re
from typing import Any

import pydantic
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from homespun.errors import HomespunError, ModelError, TooLongError

LARGEST_BODY = 4 * 2**20
MOST_TOKENS = 2**16  # new ones, in one answer
MOST_ANSWERS = 64  # to one request


class RefusalError(Exception):
    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field

    @classmethod
    def of(cls, error: Exception) -> "RefusalError":
        if isinstance(error, RefusalError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"generic.error_{error.status_code}", error.detail)
        if not isinstance(error, HomespunError):
            logging.getLogger("homespun").error("A request failed.", exc_info=error)
            return cls(500, "server_error", "The server failed. Its log has the cause.")
        if isinstance(error, ModelError):
            return cls(500, "server_error", str(error))
        message = re.sub(r"(?<!\S)--(\w[\w-]*)", lambda flag: flag[1].replace("-", "_"), str(error))
        return cls(400, "context_length_exceeded" if isinstance(error, TooLongError) else "bad_input", message)

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    def response(self, path: str) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        if not path.startswith("/api"):
            return JSONResponse(self.for_openai(), self.status, headers)
        if self.field:
            return JSONResponse({"detail": {self.field: [str(self)], "msg": str(self)}}, 422)
        code = self.code.replace("context_length_exceeded", "token_overflow")
        return JSONResponse({"detail": {"msg": str(self), "type": code}}, self.status, headers)


async def read_body[Body: pydantic.BaseModel](request: Request, shape: type[Body]) -> Body:
    """As JSON, whatever the request calls it. No body counts as an empty object."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            require_size(len(body))
        return shape.model_validate_json(body or b"{}")
    except ClientDisconnect:
        raise RefusalError(400, "bad_input", "The body was cut off.") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0]) if problem["loc"] else None
        raise RefusalError(400, "bad_input", f"{field or 'The body'}: {problem['msg']}.", field) from None


def require_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise RefusalError(413, "bad_input", f"The body is larger than the limit of {LARGEST_BODY // 2**20} MB.")
