"""Who may call, and what each call is named in replies and logs."""

import hmac
import re
import secrets
from collections.abc import Sequence

_PLAIN_ID = re.compile(r"[A-Za-z0-9._:/=+@-]{1,128}")


def request_id_from(header: str | None) -> str:
    """The caller's id if it is safe to repeat in a header and a log line, else a new one."""
    return header if header and _PLAIN_ID.fullmatch(header) else secrets.token_hex(16)


def key_accepted(keys: Sequence[str], presented: str | None) -> bool:
    """`presented` is a key, with or without `Bearer` before it. With no keys set, everyone is let in."""
    if not keys:
        return True
    if not presented:
        return False
    scheme, _, rest = presented.partition(" ")
    key = (rest.strip() if scheme.lower() == "bearer" else presented).encode(errors="replace")
    return any(hmac.compare_digest(key, known.encode()) for known in keys)
