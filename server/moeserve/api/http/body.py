"""Reading a request's JSON, with its size and shape checked before anything is built from it."""

import codecs
import re
from itertools import accumulate
from typing import Any

import msgspec
from starlette.types import Receive

from moeserve.api.http.errors import BodyTooLarge
from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_FIELD_AT_FAULT = re.compile(r"at `\$\.(\w+)|required field `(\w+)`$")
_BYTE_AT_FAULT = re.compile(r"\(byte (\d+)\)")
_NON_FINITE = re.compile(rb'"(\w+)"\s*:\s*-?(?:NaN|Infinity)')


async def read_body(receive: Receive, content_length: str, limit: int) -> bytes:
    """Raises ConnectionError if the caller leaves first."""
    too_large = BodyTooLarge(f"The body is larger than {limit:,} bytes (--max-request-bytes).")
    if content_length.isdecimal() and int(content_length) > limit:
        raise too_large
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionError
        body += message["body"]
        if len(body) > limit:
            raise too_large
        if not message.get("more_body"):
            return bytes(body).removeprefix(codecs.BOM_UTF8)


def parse_body(body: bytes, kind: Any, limits: Limits) -> Any:
    _check_shape(body, limits)
    try:
        return msgspec.json.decode(body, type=kind, strict=False)  # as vLLM does, take 16.0 and "16" for 16
    except msgspec.ValidationError as error:
        found = _FIELD_AT_FAULT.search(str(error))
        raise InvalidRequest(f"{str(error)[-500:]}.", found and (found[1] or found[2])) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _malformed(body, error) from None


def _check_shape(body: bytes, limits: Limits) -> None:
    """Two bytes of JSON can become sixty in memory, and each level of nesting takes a stack frame."""
    skeleton = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    items = skeleton.count(b'"') // 2
    if items <= limits.max_json_items:
        skeleton = b"".join(skeleton.split(b'"')[::2])
        items += (len(skeleton) + 1) // 2
    if items > limits.max_json_items:
        limit = limits.max_json_items
        raise InvalidRequest(
            f"The body has more than {limit:,} strings, lists and objects (--max-json-items)."
        )
    depths = accumulate(memoryview(skeleton.translate(_DEPTH_STEPS)).cast("b"))
    if max(depths, default=0) > limits.max_json_depth:
        raise InvalidRequest(
            f"The body nests more than {limits.max_json_depth} levels deep (--max-json-depth)."
        )


def _malformed(body: bytes, error: Exception) -> InvalidRequest:
    if at := _BYTE_AT_FAULT.search(str(error)):
        offset = int(at[1])
        if found := _NON_FINITE.search(body, max(offset - 64, 0), offset + 16):
            field = found[1].decode()
            return InvalidRequest(f"{field} must be a finite number.", field)
    return InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.")
