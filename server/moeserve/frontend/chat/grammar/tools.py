"""Grammars that hold a reply to well-formed tool calls, in the model's own dialect."""

from collections.abc import Sequence

from moeserve.frontend.chat.conversation import Chat, NamedTool, Tool
from moeserve.frontend.chat.grammar.arguments import ArgumentsGrammar
from moeserve.frontend.chat.grammar.lark import Lark
from moeserve.frontend.chat.parsers.dialects import (
    NUMBERED_PREFIX,
    CallBlock,
    CallEnvelope,
    Dialect,
    Marked,
    Pythonic,
    to_json,
)
from moeserve.frontend.chat.schema.errors import Unenforceable


def callable_tools(chat: Chat) -> list[Tool]:
    choice = chat.tool_choice
    if isinstance(choice, NamedTool):
        return [tool for tool in chat.tools if tool.name == choice.name]
    allowed = frozenset() if choice == "none" else chat.allowed_tools
    return [tool for tool in chat.tools if allowed is None or tool.name in allowed]


def text_without_calls(lark: Lark, dialect: Dialect, tools: Sequence[Tool]) -> str:
    """For a model that sees tools but may call none."""
    starts = {block.opener for block in dialect.blocks if block.opener}
    if isinstance(call := dialect.blocks[0].call, Marked) and call.start:
        starts.add(call.start)
    if not dialect.blocks[0].opener:
        starts |= {start for tool in tools for start in (f'{{"name": {to_json(tool.name)}', f"[{tool.name}(")}
    return lark.text_without(sorted(starts))


class CallGrammar:
    """The tools' schemas must be rewritten already."""

    def __init__(self, lark: Lark, dialect: Dialect, tools: Sequence[Tool], parallel: bool) -> None:
        self.text_parameters: dict[str, frozenset[str]] = {}  # for each strict tool, those written bare
        self._lark = lark
        self._dialect = dialect
        self._tools = tools
        self._parallel = parallel

    def calls(self) -> str:
        """One call or more, and nothing else."""
        block = self._dialect.blocks[0]
        return self._from_opener(block, self._lark.literal(block.opener))

    def text_or_calls(self) -> str:
        """Text, calls, or text and then calls. The parser finds no call that is not held to its schema."""
        lark, blocks = self._lark, self._dialect.blocks
        if unmarked := [block for block in blocks if not block.opener]:
            starts = "".join(f"\\{block.first_character}" for block in unmarked)
            return lark.any_of([self.calls(), lark.terminal(f"/\\s*([^\\s{starts}](?s:.*))?/")])
        by_opener = {block.opener: block for block in reversed(blocks)}
        marked = (self._from_opener(block, lark.text_through(opener)) for opener, block in by_opener.items())
        return lark.any_of([lark.any_text(), *marked])

    def _from_opener(self, block: CallBlock, opener: str) -> str:
        lark = self._lark
        call = lark.any_of([self._call(block.call, tool) for tool in self._tools])
        between = block.separator
        if block.one_call:
            between = block.closer + block.separator + block.opener + block.lead
        more = f"({lark.literal(between)} {call})*" if self._parallel else ""
        return lark.rule(f"{opener} {lark.literal(block.lead)} {call} {more} {lark.literal(block.closer)}")

    def _call(self, form: CallEnvelope | Marked | Pythonic, tool: Tool) -> str:
        try:
            return self._call_rule(form, tool)
        except Unenforceable as error:
            raise Unenforceable(f"{tool.name}: {error}") from None

    def _call_rule(self, form: CallEnvelope | Marked | Pythonic, tool: Tool) -> str:
        lark, arguments = self._lark, ArgumentsGrammar(self._lark, tool)
        if isinstance(form, CallEnvelope):
            head = lark.literal(f'{{"name": {to_json(tool.name)}, "{form.arguments_key}": ')
            rule = f'{head} {arguments.as_json()} "}}"'
        else:
            assert isinstance(form, Marked)
            name = lark.literal(form.start + tool.name)
            if form.numbered:
                name = f'{lark.literal(form.start + NUMBERED_PREFIX + tool.name)} ":" /[0-9]{{1,6}}/'
            body = arguments.as_tags(form.parameters) if form.parameters else arguments.as_json()
            end = form.end.lstrip() if form.parameters else form.end
            rule = f"{name} {lark.literal(form.name_end)} {body} {lark.literal(end)}"
        if tool.strict:
            self.text_parameters[tool.name] = frozenset(arguments.text_parameters)
        return rule
