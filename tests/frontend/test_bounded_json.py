import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.input.bounded_json import decode

quick = settings(max_examples=200, deadline=None, derandomize=True)
awkward = st.text('"\\[]{}a')
values = st.recursive(
    awkward | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(awkward, inner)
)


def parts(value):
    return [*value, *value.values()] if isinstance(value, dict) else value


def depth(value):
    return 1 + max(map(depth, parts(value)), default=0) if isinstance(value, list | dict) else 0


def items(value):
    return 1 + sum(map(items, parts(value))) if isinstance(value, list | dict) else isinstance(value, str)


@quick
@given(values)
def test_the_limits_are_exact_whatever_the_strings_hold(value):
    value = [value]
    data = json.dumps(value).encode()
    assert decode(data, Any, Limits(max_json_depth=depth(value), max_json_items=items(value))) == value
    with pytest.raises(InvalidRequest, match="--max-json-depth"):
        decode(data, Any, Limits(max_json_depth=depth(value) - 1))
    with pytest.raises(InvalidRequest, match="--max-json-items"):
        decode(data, Any, Limits(max_json_items=items(value) - 1))


@quick
@given(
    st.lists(
        st.sampled_from([b'"', b"\\", b"[", b"]", b"{", b"}", b":", b",", b"1", b"\xff", b"\\ud800", b"NaN"])
    )
)
def test_garbage_is_parsed_correctly_or_refused(pieces):
    data = b"".join(pieces)
    try:
        value = decode(data, Any, Limits())
    except InvalidRequest:
        return
    assert value == json.loads(data)
