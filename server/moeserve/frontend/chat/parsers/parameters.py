"""Reads arguments that have a tag each. Values are not escaped, so they may hold the markup themselves."""

import functools
import re

from moeserve.frontend.chat.parsers import literals
from moeserve.frontend.chat.parsers.arguments import Argument
from moeserve.frontend.chat.parsers.dialects import CallBlock, Marked, Parameters, to_json
from moeserve.frontend.chat.parsers.scanner import Malformed, Reading, Scanner

KEY = re.compile(r'[^\n"<>]*')


def read_body(
    scanner: Scanner, block: CallBlock, call: Marked, form: Parameters
) -> Reading[tuple[str, bool]]:
    """The text up to the call's end, and whether a tag marks that end."""
    ends = tuple(tag for tag in (call.end.strip(), block.closer.strip()) if tag)
    starts = tuple(tag for tag in (call.start, block.opener) if tag)
    pieces: list[str] = []
    between_values = True
    quoted_calls, first_quoted_end = 0, None

    def keep(text: str) -> None:
        nonlocal between_values
        between_values = between_values and text.isspace()
        pieces.append(text)

    while tag := (yield from scanner.take_until((*ends, *starts, form.end), keep)):
        if tag in starts and between_values and not quoted_calls:
            return "".join(pieces), False
        if tag == starts[0]:
            quoted_calls += 1
        elif tag == ends[0] and quoted_calls:
            quoted_calls -= 1
            first_quoted_end = len(pieces) if first_quoted_end is None else first_quoted_end
        elif tag in ends and not quoted_calls and (first_quoted_end is None or between_values):
            # It is the call's own end, unless a value is closed before the next call.
            ahead: list[str] = []
            following = yield from scanner.take_until((*starts, form.end), ahead.append)
            if following != form.end:
                scanner.unread("".join(ahead))
                return "".join(pieces), True
            keep("".join(ahead))
            continue
        pieces.append(scanner.take(len(tag)))
        between_values = tag == form.end
    if scanner.truncated:
        raise Malformed
    if first_quoted_end is None:
        return "".join(pieces), False
    # A value named the opening tag but quoted no whole call, so that end was the real one.
    scanner.backtrack("".join(pieces[first_quoted_end:]))
    return "".join(pieces[:first_quoted_end]), True


def split_body(body: str, block: CallBlock, form: Parameters, declared: set[str]) -> dict[str, Argument]:
    tags = _Tags(body, form)
    if body[: tags.all[0].start() if tags.all else None].strip():
        raise Malformed
    arguments: dict[str, Argument] = {}
    index = 0
    while index < len(tags.all):
        start = tags.all[index]
        if (key := start["key"]) is None:
            raise Malformed
        end = tags.balanced_end(index) or tags.nearest_end(index, declared - {*arguments, key})
        text = body[start.end() : tags.all[end].start() if end < len(tags.all) else None]
        closed = end < len(tags.all) and tags.all[end]["key"] is None
        if not closed and any(tag and tag in text for tag in (block.opener, block.call_start, form.end)):
            raise Malformed  # the model may have given up this call and begun another
        text = text.removeprefix(form.padding).removesuffix(form.padding if closed else form.gap)
        argument = _argument(text, start["kind"], form)
        if arguments.setdefault(key.strip(), argument) != argument:
            raise Malformed
        index = end + closed
    return arguments


class _Tags:
    """The opening and closing tags of a body. Each method finds the tag at which a value ends."""

    def __init__(self, body: str, form: Parameters) -> None:
        self.all = list(_tag_pattern(form).finditer(body))
        self._body = body
        self._form = form
        self._partners: dict[int, int] = {}
        opened: list[int] = []
        for index, tag in enumerate(self.all):
            if tag["key"] is not None:
                opened.append(index)
            elif opened:
                self._partners[opened.pop()] = index

    def balanced_end(self, start: int) -> int | None:
        """Steps over whole parameters that the value quotes."""
        index = self._partners.get(start)
        while index is not None and index < len(self.all):
            if self._ends_value(index):
                return index
            index += 1
            while index in self._partners:
                index = self._partners[index] + 1
            if index < len(self.all) and self.all[index]["key"] is not None:
                return None
        return None

    def nearest_end(self, start: int, expected_keys: set[str]) -> int:
        """For a value that lacks its closing tag, or only mentions an opening one."""
        in_lines = self._body.startswith(self._form.padding, self.all[start].end())
        for index in range(start + 1, len(self.all)):
            tag = self.all[index]
            if self._ends_value(index):
                return index
            if tag["key"] is None:
                raise Malformed  # text between two parameters, or a closing tag in a value that has none
            if not in_lines or self._body.endswith(self._form.gap, 0, tag.start()):
                if tag["key"] not in expected_keys:
                    raise Malformed
                return index
        return len(self.all)

    def _ends_value(self, index: int) -> bool:
        tag, following = self.all[index], self.all[index + 1] if index + 1 < len(self.all) else None
        if tag["key"] is not None or (following and following["key"] is None):
            return False
        return not self._body[tag.end() : following.start() if following else None].strip()


@functools.cache
def _tag_pattern(form: Parameters) -> re.Pattern[str]:
    if form.text_key_end == form.json_key_end:
        kinds = r"\s*".join(map(re.escape, form.text_key_end.replace("><", "> <").split()))
    else:  # the attribute that tells a string is sometimes left out
        kinds = f'{re.escape(form.text_key_end)}|{re.escape(form.json_key_end)}|">'
    return re.compile(f"{re.escape(form.start)}(?P<key>{KEY.pattern})(?P<kind>{kinds})|{re.escape(form.end)}")


def _argument(text: str, key_end: str, form: Parameters) -> Argument:
    if form.text_key_end != form.json_key_end:
        if key_end == form.text_key_end:
            return Argument(to_json(text), True)
        try:
            return (
                Argument(literals.as_json(text), True)
                if key_end == form.json_key_end
                else Argument(text, False)
            )
        except Malformed:
            pass
    return Argument(text, False)
