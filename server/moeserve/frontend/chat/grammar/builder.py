"""The grammar for a request. Whatever cannot be enforced is refused, never ignored."""

import json
from typing import Any

import msgspec

from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import Chat, Constraint
from moeserve.frontend.chat.grammar.checker import GrammarChecker
from moeserve.frontend.chat.grammar.lark import Lark, SpecialTokens
from moeserve.frontend.chat.grammar.tags import structural_tag
from moeserve.frontend.chat.grammar.tools import CallGrammar, callable_tools
from moeserve.frontend.chat.parsers.dialects import Dialect
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer

_PROBLEM_CHARACTERS = 400


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, limits: Limits) -> None:
        self._dialect = dialect
        self._limits = limits
        self._last: tuple[Constraint, str] | None = None
        self._checker = GrammarChecker(tokenizer.folder / "tokenizer.json", limits.max_grammar_seconds)
        added = tokenizer.backend.get_added_tokens_decoder().items()
        # llguidance also takes an added token for special if it looks like a tag.
        self._special = SpecialTokens(
            {t.content: i for i, t in added if t.special or (t.content[:1], t.content[-1:]) == ("<", ">")}
        )

    def build(self, constraint: Constraint | None, chat: Chat | None) -> str | None:
        """`chat` is given if the reply may call its tools. The constraint holds if it calls none."""
        if chat is None:
            return None if constraint is None else self._for_constraint(constraint)
        must_call = chat.tool_choice != "auto"
        if constraint is None and not must_call and not any(tool.strict for tool in chat.tools):
            return None
        self._check_size([tool.parameters for tool in callable_tools(chat)], "tools", outer_levels=1)
        lark = Lark(self._special)
        calls = CallGrammar(lark, self._dialect, chat)
        if must_call:
            start = calls.calls()
        elif constraint is None:
            start = calls.text_or_calls()
        else:
            self._for_constraint(constraint)  # so that an error names its field
            start = lark.any_of([self._constrained(lark, constraint), calls.calls()])
        return self._checked(lark.finish(start), "tools")

    def _for_constraint(self, constraint: Constraint) -> str:
        """Every prompt of a batch asks for the same grammar, so the last one is kept."""
        if (last := self._last) is not None and last[0] is constraint:
            return last[1]
        lark = Lark(self._special)
        grammar = self._checked(lark.finish(self._constrained(lark, constraint)), constraint.param)
        self._last = (constraint, grammar)
        return grammar

    def _constrained(self, lark: Lark, constraint: Constraint) -> str:
        kind, value = constraint.kind, constraint.value
        self._check_size(value, constraint.param)
        self._check_size(constraint.whitespace, constraint.param)
        try:
            if kind in ("json_schema", "structural_tag") and isinstance(value, str):
                value = msgspec.json.decode(value)
                self._check_size(value, constraint.param)
            match kind, value:
                case "json_object", _:
                    return lark.json({"type": "object"}, whitespace=constraint.whitespace)
                case "json_schema", dict():
                    return lark.json(value, whitespace=constraint.whitespace)
                case "structural_tag", dict():
                    return structural_tag(lark, value)
                case "regex", str():
                    return lark.regex(value)
                case "grammar", str():
                    return lark.grammar(value)
                case "choice", [_, *_] if all(isinstance(option, str) for option in value):
                    return lark.any_of(map(lark.literal, value))
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise InvalidRequest(str(error)[:_PROBLEM_CHARACTERS], constraint.param) from None
        wanted = {"regex": "a string", "grammar": "a string", "choice": "a list of strings, not empty"}
        raise InvalidRequest(f"the {kind} must be {wanted.get(kind, 'a JSON object')}", constraint.param)

    def _check_size(self, value: Any, field: str, outer_levels: int = 0) -> None:
        limits, level = self._limits, [value]
        for _ in range(limits.max_schema_depth + outer_levels):
            containers = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [child for children in containers for child in children]
        if any(map(_nests, level)):
            raise InvalidRequest(
                f"nests deeper than {limits.max_schema_depth} levels (--max-schema-depth)", field
            )
        text = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        )
        if len(text.encode(errors="replace")) > limits.max_schema_bytes:
            raise InvalidRequest(
                f"is larger than {limits.max_schema_bytes} bytes (--max-schema-bytes)", field
            )

    def _checked(self, grammar: str, field: str) -> str:
        if problem := self._checker.problem(grammar):
            reason = " ".join(problem.split())
            if len(reason) > _PROBLEM_CHARACTERS:  # the middle quotes the grammar
                reason = f"{reason[: _PROBLEM_CHARACTERS // 2]} … {reason[-_PROBLEM_CHARACTERS // 2 :]}"
            raise InvalidRequest(f"cannot be enforced: {reason}", field)
        return grammar


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)
