"""A caller's JSON, with its size and shape checked before anything is built from it."""

import re
from itertools import accumulate
from typing import Any

import msgspec

from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_FIELD_AT_FAULT = re.compile(r"`\$\.(\w+)|required field `(\w+)`$")
_BYTE_AT_FAULT = re.compile(r"\(byte (\d+)\)")
_NON_FINITE = re.compile(rb'"(\w+)"\s*:\s*-?(?:NaN|Infinity)')


def decode(data: bytes, kind: Any, limits: Limits, field: str | None = None) -> Any:
    """`field` is the request's field that holds the JSON; None means that the JSON is the whole request."""
    _check_shape(data, limits, field)
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # as vLLM does, take 16.0 and "16" for 16
    except msgspec.ValidationError as error:
        found = _FIELD_AT_FAULT.search(str(error))
        raise InvalidRequest(f"{str(error)[-500:]}.", field or (found and (found[1] or found[2]))) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if name := _non_finite_field(data, error):
            raise InvalidRequest(f"{name} must be a finite number.", field or name) from None
        raise InvalidRequest(f"{field or 'The body'} is not valid JSON in UTF-8: {error}.", field) from None


def _check_shape(data: bytes, limits: Limits, field: str | None) -> None:
    """Two bytes of JSON can become sixty in memory, and each level of nesting takes a stack frame."""
    subject, most, deepest = field or "The body", limits.max_json_items, limits.max_json_depth
    skeleton = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    items = skeleton.count(b'"') // 2
    if items <= most:
        skeleton = b"".join(skeleton.split(b'"')[::2])
        items += (len(skeleton) + 1) // 2
    if items > most:
        message = f"{subject} has more than {most:,} strings, lists and objects (--max-json-items)."
        raise InvalidRequest(message, field)
    if max(accumulate(memoryview(skeleton.translate(_DEPTH_STEPS)).cast("b")), default=0) > deepest:
        raise InvalidRequest(f"{subject} nests more than {deepest} levels deep (--max-json-depth).", field)


def _non_finite_field(data: bytes, error: Exception) -> str | None:
    at = _BYTE_AT_FAULT.search(str(error))
    found = at and _NON_FINITE.search(data, max(int(at[1]) - 64, 0), int(at[1]) + 16)
    return found[1].decode() if found else None
