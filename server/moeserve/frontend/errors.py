"""Why a request was refused or cut short. Each protocol maps these to its own status codes."""


class RequestError(Exception):
    """The message is for the caller. `field` is the request's field at fault, if one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message if field is None or field in message else f"{field}: {message}")
        self.field = field


class InvalidRequest(RequestError):
    """Sending it again will not help."""


class ContextOverflow(InvalidRequest):
    """The prompt and the reply do not fit. `prompt_tokens` is None if the prompt was too long to count."""

    def __init__(self, message: str, field: str, max_model_len: int, prompt_tokens: int | None) -> None:
        super().__init__(message, field)
        self.max_model_len = max_model_len
        self.prompt_tokens = prompt_tokens


class Unauthorized(RequestError):
    """No key, or the wrong one."""


class ForeignOrigin(RequestError):
    """A browser sent it for a web page that is not among --allowed-origins."""


class BodyTooLarge(RequestError):
    """Past --max-request-bytes."""


class BodyTooSlow(RequestError):
    """Past --max-upload-seconds."""


class NotFound(RequestError):
    """No such route, or nothing is stored under the id that it names."""


class UnknownModel(NotFound):
    """It names a model that this server does not serve."""


class Overloaded(RequestError):
    """The queue is full, or the caller has fallen too far behind in reading."""


class Unavailable(RequestError):
    """The server is loading or shutting down."""


class GenerationFailed(RequestError):
    """The fault is the server's."""
