"""The grammar for a request. What cannot be enforced is refused, except in a tool that is not strict."""

import json
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import Chat, Constraint, NamedTool, Tool
from moeserve.frontend.chat.grammar.checker import GrammarChecker
from moeserve.frontend.chat.grammar.lark import Lark, SpecialTokens
from moeserve.frontend.chat.grammar.tags import structural_tag
from moeserve.frontend.chat.grammar.tools import CallGrammar, callable_tools, text_without_calls
from moeserve.frontend.chat.parsers.dialects import Dialect
from moeserve.frontend.chat.schema.errors import Budget, Unenforceable
from moeserve.frontend.chat.schema.inspection import ALL_TYPES, allowed_types, declared_types, variants
from moeserve.frontend.chat.schema.lark_pattern import lark_pattern
from moeserve.frontend.chat.schema.rewriting import rewrite
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer

_PROBLEM_CHARACTERS = 400


class Grammar(Struct, frozen=True):
    text: str | None  # in llguidance's form
    text_parameters: dict[str, frozenset[str]] = {}  # for each strict tool, those that are written bare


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

    def build(self, constraint: Constraint | None, chat: Chat | None) -> Grammar:
        """With tools, the constraint holds for a reply that calls none."""
        tools = callable_tools(chat) if chat else []
        if chat is None or not tools:
            if constraint is not None:
                return Grammar(self._for_constraint(constraint))
            if chat is None or not chat.tools:
                return Grammar(None)
            lark = Lark(self._special)
            start = text_without_calls(lark, self._dialect, chat.tools)
            return Grammar(self._checked(lark.finish(start), "tools"))
        is_free = chat.tool_choice == "auto" and len(tools) == len(chat.tools)
        if constraint is None and is_free and not any(tool.strict for tool in tools):
            return Grammar(None)
        if constraint is not None and chat.tool_choice == "auto":
            self._for_constraint(constraint)  # so that an error names its field
        self._check_size([tool.parameters for tool in tools if tool.strict], "tools", outer_levels=1)
        budgets = {True: Budget(), False: Budget()}  # so that loose tools cannot get a strict one refused
        tools = [self._rewritten(tool, budgets[bool(tool.strict)]) for tool in tools]
        try:
            return self._for_tools(tools, chat, constraint)
        except InvalidRequest:
            if all(tool.strict for tool in tools):
                raise
        # Some loose tool's schema is at fault, or they are too large together.
        deadline = time.monotonic() + self._limits.max_grammar_seconds
        for loosen in (partial(self._loosened, chat=chat, deadline=deadline), _with_names_only):
            with suppress(InvalidRequest):
                return self._for_tools([t if t.strict else loosen(t) for t in tools], chat, constraint)
        return self._for_tools([t if t.strict else _with_any_arguments(t) for t in tools], chat, constraint)

    def _rewritten(self, tool: Tool, budget: Budget) -> Tool:
        schema = self._dialect.ordered(tool.parameters) or {"properties": {}, "additionalProperties": False}
        try:
            if tool.input_grammar is not None:
                text = {"type": "string", "pattern": lark_pattern(tool.input_grammar, budget)}
                schema = schema | {"properties": {"input": text}}
            self._check_size(schema, "tools")
            budget.spend_on_text(json.dumps(schema))
            if "object" not in declared_types(schema):
                raise Unenforceable("its parameters must have the type object")
            rewritten = rewrite(schema, not tool.strict, budget)
        except (Unenforceable, InvalidRequest) as error:
            if tool.strict:
                raise _refusal(f"{tool.name}: {error}", "tools") from None
            return _with_any_arguments(tool)
        return replace(tool, parameters=rewritten | {"type": "object"})

    def _loosened(self, tool: Tool, chat: Chat, deadline: float) -> Tool:
        """The tool as it is if its own grammar compiles, and otherwise with less of its schema."""
        for candidate in (tool, _with_names_only(tool)):
            with suppress(InvalidRequest):
                if time.monotonic() < deadline:
                    self._for_tools([candidate], chat, None)
                    return candidate
        return _with_any_arguments(tool)

    def _for_tools(self, tools: list[Tool], chat: Chat, constraint: Constraint | None) -> Grammar:
        lark = Lark(self._special)
        parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
        calls = CallGrammar(lark, self._dialect, tools, parallel)
        try:
            if chat.tool_choice != "auto":
                start = calls.calls()
            elif constraint is None:
                start = calls.text_or_calls()
            else:
                start = lark.any_of([self._constrained(lark, constraint), calls.calls()])
        except Unenforceable as error:
            raise _refusal(str(error), "tools") from None
        return Grammar(self._checked(lark.finish(start), "tools"), calls.text_parameters)

    def _for_constraint(self, constraint: Constraint) -> str:
        """Every prompt of a batch asks for the same grammar, so the last one is kept."""
        if (last := self._last) is not None and last[0] is constraint:
            return last[1]
        lark = Lark(self._special)
        start = self._constrained(lark, constraint)
        grammar = self._checked(lark.finish(start, self._can_be_canonical(constraint)), constraint.param)
        self._last = (constraint, grammar)
        return grammar

    def _can_be_canonical(self, constraint: Constraint) -> bool:
        """Whether each stretch of text that it dictates is at most one of its own strings.

        In JSON, optional white space ends a stretch. A string that spells a special token would be split into
        that token, which no text matches.
        """
        if constraint.kind not in ("json_schema", "choice") or constraint.whitespace is not None:
            return False
        value = constraint.value
        text = json.dumps(msgspec.json.decode(value) if isinstance(value, str) else value, ensure_ascii=False)
        return '"pattern' not in text and not self._special.pattern.search(text)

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
                    return lark.json(rewrite(value, False, lark.budget), whitespace=constraint.whitespace)
                case "structural_tag", dict():
                    return structural_tag(lark, value)
                case "regex", str():
                    return lark.regex(value)
                case "grammar", str():
                    return lark.grammar(value)
                case "choice", [_, *_] if all(isinstance(option, str) for option in value):
                    return lark.any_of(map(lark.literal, value))
        except Unenforceable as error:
            raise _refusal(str(error), constraint.param) from None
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
            raise _refusal(problem, field)
        return grammar


def _refusal(problem: str, field: str) -> InvalidRequest:
    reason = " ".join(problem.replace("<non-verbose/>", "").split())
    if len(reason) > _PROBLEM_CHARACTERS:  # the middle quotes the grammar
        reason = f"{reason[: _PROBLEM_CHARACTERS // 2]} … {reason[-_PROBLEM_CHARACTERS // 2 :]}"
    return InvalidRequest(f"cannot be enforced: {reason}", field)


def _with_names_only(tool: Tool) -> Tool:
    """Keeps each parameter's name and type, and which are required."""
    root = tool.parameters
    found = variants(root, root) or []
    properties = {
        key: {"type": sorted(allowed_types({"anyOf": [v.member(key) for v in found]}, root) or ALL_TYPES)}
        for key in dict.fromkeys(key for variant in found for key in variant.keys)
    }
    required = [key for key in properties if all(key in variant.required for variant in found)]
    if not properties:
        return _with_any_arguments(tool)
    return replace(tool, parameters={"type": "object", "properties": properties, "required": required})


def _with_any_arguments(tool: Tool) -> Tool:
    return replace(tool, parameters={"type": "object"})


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)
