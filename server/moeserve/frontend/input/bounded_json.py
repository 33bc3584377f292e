"""A caller's JSON, with its size and shape checked before anything is built from it."""

import contextlib
from itertools import accumulate
from typing import Any

import msgspec

from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def decode(data: bytes, kind: Any, limits: Limits, field: str | None = None) -> Any:
    """`field` is the request's field that holds the JSON; None means that the JSON is the whole request."""
    check_shape(data, limits, field)
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # as vLLM does, take 16.0 and "16" for 16
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{str(error)[-500:]}.", field or _field_at_fault(data, kind)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # Python's json module writes these words. As numbers out of range, they can be traced to a field.
        numeric = data.replace(b"NaN", b"1e999").replace(b"Infinity", b"1e999")
        if numeric != data and (name := _field_at_fault(numeric, kind)):
            raise InvalidRequest(f"{name} must be a finite number.", field or name) from None
        raise InvalidRequest(f"{field or 'The body'} is not valid JSON in UTF-8: {error}.", field) from None


def check_shape(data: bytes, limits: Limits, field: str | None) -> None:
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


def _field_at_fault(data: bytes, kind: Any) -> str | None:
    """The first field of a Struct that cannot be decoded by itself, or is missing."""
    if not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
        return None
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        given = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        for name in filter(fields.__contains__, given):
            try:
                msgspec.json.decode(given[name], type=fields[name].type, strict=False)
            except msgspec.ValidationError:
                return name
        return next((name for name, field in fields.items() if field.required and name not in given), None)
    return None
