"""Why a request was refused or cut short. Each protocol maps these to its own status codes."""


class RequestError(Exception):
    """The message is for the caller. `field` is the request's field at fault, if one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message if field is None or field in message else f"{field}: {message}")
        self.field = field


class InvalidRequest(RequestError):
    """Sending it again will not help."""


class UnknownModel(RequestError):
    """It names a model that this server does not serve."""


class Overloaded(RequestError):
    """The queue is full, or the caller has fallen too far behind in reading."""


class Unavailable(RequestError):
    """The server is loading or shutting down."""


class GenerationFailed(RequestError):
    """The fault is the server's."""
