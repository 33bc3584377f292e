"""Refusals as HTTP statuses, and as OpenAI's and Anthropic's error bodies."""

from typing import Self

from msgspec import Struct

from moeserve.frontend.errors import (
    BodyTooLarge,
    BodyTooSlow,
    ContextOverflow,
    ForeignOrigin,
    GenerationFailed,
    InvalidRequest,
    NotFound,
    Overloaded,
    RequestError,
    Unauthorized,
    Unavailable,
)


class WrongMethod(RequestError):
    """The path exists, but not for this method."""


# The status, vLLM's name for the error, and Anthropic's.
_KINDS: dict[type[RequestError], tuple[int, str, str]] = {
    InvalidRequest: (400, "BadRequestError", "invalid_request_error"),
    Unauthorized: (401, "AuthenticationError", "authentication_error"),
    ForeignOrigin: (403, "PermissionDeniedError", "permission_error"),
    NotFound: (404, "NotFoundError", "not_found_error"),
    WrongMethod: (405, "MethodNotAllowedError", "invalid_request_error"),
    BodyTooSlow: (408, "RequestTimeoutError", "timeout_error"),
    BodyTooLarge: (413, "RequestTooLargeError", "request_too_large"),
    Overloaded: (429, "RateLimitError", "rate_limit_error"),
    GenerationFailed: (500, "InternalServerError", "api_error"),
    Unavailable: (503, "ServiceUnavailableError", "overloaded_error"),
}


def _kind_of(error: RequestError) -> tuple[int, str, str]:
    return next(_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS)


def status_of(error: RequestError) -> int:
    return _kind_of(error)[0]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int | str


class ErrorReply(Struct):
    error: ErrorDetail

    @classmethod
    def of(cls, error: RequestError) -> Self:
        status, name, _ = _kind_of(error)
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else status
        return cls(ErrorDetail(str(error), name, error.field, code))


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicErrorReply(Struct, tag="error"):
    error: AnthropicErrorDetail

    @classmethod
    def of(cls, error: RequestError) -> Self:
        message = str(error)
        if isinstance(error, ContextOverflow):  # Anthropic's clients recognise it by these words
            tokens = max(error.prompt_tokens or 0, error.max_model_len + 1)
            message = f"prompt is too long: {tokens} tokens > {error.max_model_len} maximum. {message}"
        return cls(AnthropicErrorDetail(_kind_of(error)[2], message))
