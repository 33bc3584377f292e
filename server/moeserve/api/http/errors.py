"""Refusals as HTTP statuses, and as OpenAI's and Anthropic's error bodies."""

from typing import Self

from msgspec import Struct

from moeserve.frontend.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownModel,
)


class Unauthorized(RequestError):
    """No key, or the wrong one."""


class UnknownRoute(RequestError):
    """No such path."""


class WrongMethod(RequestError):
    """The path exists, but not for this method."""


class BodyTooLarge(RequestError):
    """Past --max-request-bytes."""


class BodyTooSlow(RequestError):
    """Past --max-upload-seconds."""


# The status, vLLM's name for the error, and Anthropic's.
_KINDS: dict[type[RequestError], tuple[int, str, str]] = {
    InvalidRequest: (400, "BadRequestError", "invalid_request_error"),
    Unauthorized: (401, "AuthenticationError", "authentication_error"),
    UnknownModel: (404, "NotFoundError", "not_found_error"),
    UnknownRoute: (404, "NotFoundError", "not_found_error"),
    WrongMethod: (405, "MethodNotAllowedError", "invalid_request_error"),
    BodyTooSlow: (408, "RequestTimeoutError", "timeout_error"),
    BodyTooLarge: (413, "RequestTooLargeError", "request_too_large"),
    Overloaded: (429, "RateLimitError", "rate_limit_error"),
    GenerationFailed: (500, "InternalServerError", "api_error"),
    Unavailable: (503, "ServiceUnavailableError", "overloaded_error"),
}


def status_of(error: RequestError) -> int:
    return _KINDS[type(error)][0]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(Struct):
    error: ErrorDetail

    @classmethod
    def of(cls, error: RequestError) -> Self:
        status, name, _ = _KINDS[type(error)]
        return cls(ErrorDetail(str(error), name, error.field, status))


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicErrorReply(Struct, tag="error"):
    error: AnthropicErrorDetail

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(AnthropicErrorDetail(_KINDS[type(error)][2], str(error)))
