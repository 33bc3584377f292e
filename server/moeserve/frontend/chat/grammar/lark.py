"""Writes a grammar in llguidance's dialect of Lark. Each method returns an expression to use in a rule."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import grammar_from, regex_to_lark

from moeserve.frontend.chat.schema.errors import Budget

_ANY = "/(?s:.*)/"
# Unbounded white space lets a model pad a reply until it runs out of tokens.
_JSON_SPACE = r"[\x20\x0A\x0D\x09]{1,48}"
_STATE_BITS = 64


class SpecialTokens:
    """The tokens that no text in a grammar matches, so that it has to name them."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Lark:
    space = f"/{_JSON_SPACE}/?"

    def __init__(self, special: SpecialTokens) -> None:
        self.budget = Budget()  # for rewriting all the schemas in this grammar
        self._special = special
        self._rules: list[str] = []
        self._grammars: list[dict[str, Any]] = []

    def finish(self, start: str, canonical: bool = False) -> str:
        """`canonical` has text that the grammar dictates split into tokens as the tokenizer would split it.

        For that, llguidance works out all such text at once, which a few nested repeats make gigabytes.
        """
        options = f"%llguidance {json.dumps({'no_forcing': not canonical})}"
        main = {"name": "reply", "lark_grammar": "\n".join([options, f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._grammars]})

    @staticmethod
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def literal(self, text: str) -> str:
        # The lexer never backs up, so "\n" and "\n</a>" as two words would make "\n<b>" impossible.
        body = text.lstrip("\n")
        words = ['"\\n"'] * (len(text) - len(body))
        for index, piece in enumerate(self._special.pattern.split(body)):
            if piece:  # the pattern has a group, so its matches are at the odd places
                words.append(f"<[{self._special.ids[piece]}]>" if index % 2 else self.quoted(piece))
        return " ".join(words) or '""'

    def any_of(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def unordered(
        self, required: Sequence[str], optional: Sequence[str], repeated: str | None, separator: str
    ) -> str:
        """Each required item once and each optional one at most once, in any order.

        A parametric rule keeps a bit for each. Past its width, optional items may repeat, and required ones
        come first, in order.
        """
        gap = self.literal(separator)
        leading, required = required[:-_STATE_BITS], required[-_STATE_BITS:]
        items = [self.rule(item) for item in (*required, *optional, *filter(None, [repeated]))]
        if not items:
            return '""'
        counted = min(len(required) + len(optional), _STATE_BITS)
        name = f"unordered_{len(self._rules)}"
        choices = [
            f"{item} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items[:counted])
        ]
        choices += [f"{item} {name}::_" for item in items[counted:]]
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        more = f" %if not(is_ones([0:{counted}]))" if counted == len(items) else ""
        self._rules.append(f'{name}::_: ""{done} | {gap} {name}_item::_{more}')
        self._rules.append(f"{name}_item::_: {' | '.join(choices)}")
        first = self.rule(" ".join([*(f"{item} {gap}" for item in leading), f"{name}_item::0"]))
        return first if required else f"{first}?"

    def terminal(self, body: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def any_text(self) -> str:
        return self.terminal(_ANY)

    def text_without(self, markers: Sequence[str]) -> str:
        return self.terminal(f"{_ANY} & ~({_ANY} ({' | '.join(map(self.quoted, markers))}) {_ANY})")

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first marker, be it spelt out or written with its special tokens."""
        spelt = self.rule(f"{_ANY} {self.quoted(marker)}", "[lazy]")
        token = self._special.pattern.search(marker)
        if token is None:
            return spelt
        before = self.terminal(f"{_ANY} {self.quoted(marker[: token.start()])}")
        return self.any_of([spelt, f"{before} {self.literal(marker[token.start() :])}"])

    def json(self, schema: Mapping[str, Any], lenient: bool = False, whitespace: str | None = None) -> str:
        """A lenient schema ignores the keywords that cannot be enforced. Any other is refused for them."""
        gaps = (
            {"whitespace_flexible": False}
            if whitespace == ""
            else {"whitespace_pattern": whitespace or _JSON_SPACE}
        )
        options = {**gaps, "lenient": lenient, "coerce_one_of": lenient}
        return self._embed({"json_schema": {**schema, "x-guidance": options}})

    def regex(self, pattern: str) -> str:
        return self._embed(
            {"lark_grammar": f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""'}
        )

    def grammar(self, text: str) -> str:
        """Lark or GBNF. Raises ValueError for GBNF that does not parse."""
        return self._embed({"lark_grammar": grammar_from("grammar", text)})

    def _embed(self, grammar: dict[str, Any]) -> str:
        name = f"part_{len(self._grammars)}"
        self._grammars.append({**grammar, "name": name})
        return self.rule(f"@{name}")
