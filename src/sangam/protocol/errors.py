"""Gives every failure the shape of its route's API, and a status that tells a client whether to retry."""

from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.errors import (
    OverloadedError,
    RequestError,
    RequestFailedError,
    RequestTimeoutError,
    UnavailableError,
    UnknownModelError,
)

MESSAGES = "/v1/messages"  # this route and those under it are Anthropic's; all others are OpenAI's
NO_THREADS = "thread_unsupported_request"  # at this code, Anthropic's client sends the whole conversation


class BodyTooLargeError(RequestError):
    """The request's body is over the limit."""


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


class _ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: _ErrorDetail


class _AnthropicDetail(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: _AnthropicDetail


class ErrorResponse(NamedTuple):
    status: int
    body: ErrorBody


_INVALID = "invalid_request_error"
# Error, status, type, code. The first that matches wins.
_KINDS: list[tuple[type[Exception], int, str, str | None]] = [
    (AuthenticationError, 401, _INVALID, "invalid_api_key"),
    (UnknownModelError, 404, _INVALID, "model_not_found"),
    (BodyTooLargeError, 413, _INVALID, "request_too_large"),
    (RequestError, 400, _INVALID, None),
    (OverloadedError, 429, "rate_limit_error", "overloaded"),
    (RequestFailedError, 500, "server_error", "request_failed"),
    (UnavailableError, 503, "server_error", "unavailable"),
    (RequestTimeoutError, 504, "server_error", "timeout"),
]
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def describe(error: Exception) -> ErrorResponse:
    for kind, status, type_name, code in _KINDS:
        if isinstance(error, kind):
            param, own_code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
            return ErrorResponse(status, error_body(str(error), type_name, param, own_code or code))
    return ErrorResponse(500, error_body("the server failed; its log has the cause", "server_error"))


def is_anthropic(route: str) -> bool:
    return f"{route}/".startswith(f"{MESSAGES}/")


def body_for(route: str, response: ErrorResponse) -> dict[str, Any]:
    """The error's body, in the shape that the route's clients read."""
    if not is_anthropic(route):
        return dict(response.body)
    detail = response.body["error"]
    # Claude Code shortens the conversation when it sees these words.
    opening = "prompt is too long: " if detail["code"] == "context_length_exceeded" else ""
    kind = _ANTHROPIC_TYPES.get(response.status, _INVALID)
    error: _AnthropicDetail = {"type": kind, "message": opening + detail["message"]}
    if detail["code"] == NO_THREADS:
        error["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": error}


def error_body(message: str, type_name: str, param: str | None = None, code: str | None = None) -> ErrorBody:
    return {"error": {"message": message, "type": type_name, "param": param, "code": code}}
