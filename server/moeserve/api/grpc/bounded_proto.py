"""A caller's message, with its fields counted before anything is built from it."""

import asyncio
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
    """A packed list of numbers is one field."""
    messages = [(root, 0, len(data))]
    while messages:
        descriptor, at, end = messages.pop()
        while at < end:
            if (most := most - 1) < 0:
                return True
            tag, at = _varint(data, at)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT:
                _, at = _varint(data, at)
            elif wire_type == _DELIMITED:
                length, at = _varint(data, at)
                field = descriptor.fields_by_number.get(number)
                if length and field and field.message_type:
                    messages.append((field.message_type, at, min(at + length, end)))
                at += length
            elif wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            else:
                raise DecodeError
    return False


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
