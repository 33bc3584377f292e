"""Structural tags: free text in which marked stretches follow a schema."""

from typing import Annotated, Any, Union

import msgspec
from msgspec import Meta, Struct

from moeserve.frontend.chat.grammar.lark import Lark
from moeserve.frontend.chat.schema.rewriting import rewrite

Text = Annotated[str, Meta(min_length=1)]


class _Format(Struct, tag_field="type", kw_only=True):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Annotated[str, Meta(pattern="^json$")] = "json"


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _AnyText(_Format, tag="any_text"):
    excludes: Annotated[list[str], Meta(max_length=0)] = []


class _Sequence(_Format, tag="sequence"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class _Or(_Format, tag="or"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class _Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str | Annotated[list[str], Meta(min_length=1)]


class _Tags(_Format):
    tags: Annotated[list[_Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags, tag="triggered_tags", kw_only=True):
    triggers: list[Text]


class _Separated(_Tags, tag="tags_with_separator", kw_only=True):
    separator: str


Format = Union[  # noqa: UP007
    _ConstString, _JsonSchema, _Regex, _Grammar, _AnyText, _Sequence, _Or, _Tag, _Triggered, _Separated
]


class _Structure(Struct):
    begin: str
    end: str
    schema: dict[str, Any] | bool = True


class _StructuralTag(Struct):
    """Either a format, or the older list of structures with their triggers."""

    format: Format | None = None
    structures: list[_Structure] = []
    triggers: list[Text] = []


def structural_tag(lark: Lark, value: dict[str, Any]) -> str:
    """Raises ValueError for a tag that is ill-formed."""
    parsed = msgspec.convert(value, _StructuralTag)
    if parsed.format is not None:
        return _expression(lark, parsed.format)
    if not parsed.structures:
        raise ValueError("a structural tag needs `format` or `structures`")
    tags = [_Tag(s.begin, _JsonSchema(s.schema), s.end) for s in parsed.structures]
    return _triggered(lark, _Triggered(tags=tags, triggers=parsed.triggers))


def _expression(lark: Lark, form: Format) -> str:
    match form:
        case _ConstString():
            return lark.literal(form.value)
        case _JsonSchema():
            schema = form.json_schema if isinstance(form.json_schema, dict) else {"allOf": [form.json_schema]}
            return lark.json(rewrite(schema, False, lark.budget))
        case _Regex():
            return lark.regex(form.pattern)
        case _Grammar():
            return lark.grammar(form.grammar)
        case _AnyText():
            return lark.any_text()
        case _Sequence():
            return _sequence(lark, form.elements)
        case _Or():
            return lark.any_of(_expression(lark, element) for element in form.elements)
        case _Tag():
            return _tag(lark, form)
        case _Triggered():
            return _triggered(lark, form)
        case _Separated():
            tag = lark.any_of(_tag(lark, tag) for tag in form.tags)
            more = "" if form.stop_after_first else f"({lark.literal(form.separator)} {tag})*"
            return lark.rule(f"({tag} {more}){'' if form.at_least_one else '?'}")


def _sequence(lark: Lark, elements: list[Format]) -> str:
    """Free text needs to know what ends it."""
    parts, rest = [], elements[::-1]
    while rest:
        element = rest.pop()
        if not (isinstance(element, _AnyText) and rest):
            parts.append(_expression(lark, element))
        elif isinstance(following := rest.pop(), _ConstString) and following.value:
            parts.append(lark.text_through(following.value))
        elif isinstance(following, _Tag) and following.begin:
            parts += [lark.text_through(following.begin), _tag(lark, following, len(following.begin))]
        else:
            raise ValueError("`any_text` must come last, or before a `const_string` or a `tag`")
    return lark.rule(" ".join(parts))


def _tag(lark: Lark, tag: _Tag, already_written: int = 0) -> str:
    begin = lark.literal(tag.begin[already_written:])
    ends = [tag.end] if isinstance(tag.end, str) else tag.end
    if isinstance(tag.content, _AnyText) and all(ends):
        return lark.rule(f"{begin} {lark.any_of(map(lark.text_through, ends))}")
    return lark.rule(f"{begin} {_expression(lark, tag.content)} {lark.any_of(map(lark.literal, ends))}")


def _triggered(lark: Lark, form: _Triggered) -> str:
    after_text = []
    for tag in form.tags:
        trigger = next((trigger for trigger in form.triggers if tag.begin.startswith(trigger)), None)
        if trigger is None:
            raise ValueError(f"the tag {tag.begin!r} begins with none of the triggers")
        after_text.append(f"{lark.text_through(trigger)} {_tag(lark, tag, len(trigger))}")
    next_tag = lark.any_of(after_text)
    first = lark.any_of(_tag(lark, tag) for tag in form.tags) if form.at_least_one else ""
    if form.stop_after_first:
        return first or lark.any_of([next_tag, lark.any_text()])
    return lark.rule(f"{first} {next_tag}* {lark.any_text()}")
