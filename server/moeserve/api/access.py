"""Who may call, what each call is named, and the log line of one that is refused."""

import hmac
import ipaddress
import logging
import re
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from moeserve.config.api import ApiSettings
from moeserve.frontend.errors import ForeignOrigin, GenerationFailed, RequestError

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[A-Za-z0-9._:/=+@-]{1,128}")


def request_id_from(header: str | None) -> str:
    """The caller's id if it is safe to repeat in a header and a log line, else a new one."""
    return header if header and _PLAIN_ID.fullmatch(header) else secrets.token_hex(16)


def accepted_key(api: ApiSettings, headers: Mapping[str, str]) -> str | None:
    """Either header may hold it, with or without `Bearer`. With no keys set, everyone gets the empty one."""
    for presented in filter(None, (headers.get("authorization"), headers.get("x-api-key"))):
        scheme, _, rest = presented.partition(" ")
        key = (rest.strip() if scheme.lower() == "bearer" else presented).encode(errors="replace")
        if key and any(hmac.compare_digest(key, known.encode()) for known in api.api_key):
            return key.decode()
    return None if api.api_key else ""


def check_origin(api: ApiSettings, origin: str | None, host: str | None) -> None:
    """Any page can make a browser POST to this server, and the browser then names the page in `Origin`."""
    if origin is None or origin in api.allowed_origins or "*" in api.allowed_origins:
        return
    # A page can point its own name at this server (DNS rebinding), but not an address, and it has no key.
    if origin.partition("://")[2] != host or not (api.api_key or _names_an_address(origin)):
        raise ForeignOrigin("This Origin may not call the server; list it in --allowed-origins.", "Origin")


def _names_an_address(origin: str) -> bool:
    try:
        name = urlsplit(origin).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


def as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request met an unexpected error.", exc_info=error, extra={"request_id": request_id})
    return GenerationFailed("The server met an unexpected error; its log has the details.")


def log_refusal(route: str, status: int | str, error: RequestError, request_id: str | None = None) -> None:
    """The error's message is left out, since it may quote the request."""
    if not isinstance(error, GenerationFailed):  # logged with its cause where it happened
        extra = {"status": status, "route": route, "field": error.field}
        logger.info(
            "Refused %s with %s (%s)%s.",
            *(route, status, type(error).__name__, f", field {error.field}" if error.field else ""),
            extra=extra | ({"request_id": request_id} if request_id else {}),
        )
