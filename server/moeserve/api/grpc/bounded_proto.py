"""A caller's message, with its fields counted before anything is built from it."""

import asyncio
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LEAST_FIELD_BYTES = 2


async def decode(data: bytes, kind: Any, limits: Limits) -> Any:
    """Two bytes on the wire can become a hundred in memory, and parsing holds up every other call."""
    most = limits.max_json_items
    may_have_more = len(data) > most * _LEAST_FIELD_BYTES
    if may_have_more and await asyncio.to_thread(_has_more_fields, data, kind.DESCRIPTOR, most):
        raise InvalidRequest(f"The message has more than {most:,} fields (--max-json-items).")
    return kind.FromString(data)


def _has_more_fields(data: bytes, root: Descriptor, most: int) -> bool:
    """A packed list of numbers is one field. One-byte numbers are read inline, which halves the time."""
    messages, size = [(root, 0, len(data))], len(data)
    while messages:
        descriptor, at, end = messages.pop()
        nested = _nested_messages(descriptor)
        while at < end:
            if (most := most - 1) < 0:
                return True
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            wire_type = tag & 7
            if wire_type in (_DELIMITED, _VARINT):
                value, at = (data[at], at + 1) if at < size and data[at] < 0x80 else _varint(data, at)
                if wire_type == _DELIMITED and value:
                    if tag >> 3 in nested:
                        messages.append((nested[tag >> 3], at, min(at + value, end)))
                    at += value
            elif wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            else:
                raise DecodeError
    return False


@cache
def _nested_messages(descriptor: Descriptor) -> dict[int, Descriptor]:
    return {field.number: field.message_type for field in descriptor.fields if field.message_type}


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
