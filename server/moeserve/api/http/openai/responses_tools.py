"""The tools of a Responses request, between the client's names and the model's."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from moeserve.api.http.content import unsupported_type
from moeserve.api.http.openai.custom_tools import InputFormat, custom_tool
from moeserve.api.http.toolset import ToolSet
from moeserve.frontend.chat.conversation import NamedTool, Tool, ToolChoice
from moeserve.frontend.errors import InvalidRequest

SEARCH = "tool_search"
_LEFT_OUT = "web_search"  # Codex offers it beside its own tools, so refusing it there would refuse Codex
# A namespace's text is repeated for each of its tools, and a name is looked for among all tools.
_MAX_REPEATS = 2**22

InNamespace = Callable[[Tool, str, str], Tool]


class ResponseTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "list[ResponseTool] | None" = None  # of a namespace
    execution: Literal["server", "client"] | None = None  # of a tool search

    @property
    def is_left_out(self) -> bool:
        return self.type.startswith(_LEFT_OUT)


class ToolName(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ResponseToolChoice(ToolName):
    mode: Literal["auto", "required"] | None = None  # of allowed_tools
    tools: list[ToolName] | None = None


class ToolEntry(Struct, omit_defaults=True):
    definition: ResponseTool | None = None
    reference: ToolName | None = None


class ToolUpdate(Struct, omit_defaults=True):
    add: list[ToolEntry] = []
    remove: list[ToolName] = []
    replace: list[ToolEntry] | None = None


class ResponseTools:
    def __init__(self, declared: list[ResponseTool], in_namespace: InNamespace) -> None:
        if declared and all(tool.is_left_out for tool in declared):  # the reply would pass for a searched one
            raise unsupported_type("tools", "a tool", declared[0].type)
        self.origins: dict[str, ToolName] = {}  # by the name that the model calls
        self._in_namespace = in_namespace
        self._repeats = 0
        # Only the client can run a search. Without one, every tool is shown from the start.
        self._defers = any(tool.type == SEARCH and tool.execution == "client" for tool in declared)
        self.set = ToolSet(self._convert(declared, "tools"))

    def define(self, tools: list[ResponseTool]) -> tuple[list[str], tuple[Tool, ...]]:
        """The names of these tools of the history, and those that are new to the model."""
        converted = list(self._convert(tools, "input"))
        return [tool.name for tool in converted], tuple(new for t in converted for new in self.set.define(t))

    def update(self, update: ToolUpdate) -> tuple[Tool, ...]:
        """Apply a change in mid-conversation. Returns the tools that are new to the model."""
        removed = self._all_named(update.remove, "input") if update.replace is None else list(self.origins)
        self._spend(len(removed), "input")
        for name in removed:
            self.set.remove(name)
        entries = update.add + (update.replace or [])
        _, defined = self.define([entry.definition for entry in entries if entry.definition])
        names = self._all_named([entry.reference for entry in entries if entry.reference], "input")
        return (*defined, *(tool for name in names for tool in self.set.load(name)))

    def called_name(self, name: str, namespace: str | None) -> str:
        qualified = self._in_namespace(Tool(name), namespace, "").name if namespace else name
        return name if namespace == name and qualified not in self.origins else qualified

    def choice(
        self, given: Literal["auto", "none", "required"] | ResponseToolChoice | None
    ) -> tuple[ToolChoice, frozenset[str] | None]:
        if not isinstance(given, ResponseToolChoice):
            return given or "auto", None
        if given.type == "allowed_tools":
            return given.mode or "auto", frozenset(self._all_named(given.tools or [], "tool_choice"))
        first, *others = self._named(given, "tool_choice")
        return ("required", frozenset([first, *others])) if others else (NamedTool(first), None)

    def _all_named(self, tools: list[ToolName], field: str) -> list[str]:
        return [
            name for tool in tools if not tool.type.startswith(_LEFT_OUT) for name in self._named(tool, field)
        ]

    def _named(self, chosen: ToolName, field: str) -> list[str]:
        """The model's names for a tool, for a namespace's tools, or for a bare name in any namespace."""
        if chosen.type not in ("function", "custom", "namespace", SEARCH):
            raise unsupported_type(field, "a tool", chosen.type)
        exact = self.called_name(chosen.name or SEARCH, chosen.namespace)
        self._spend(len(self.origins), field)
        if chosen.type == "namespace":
            names = [name for name, origin in self.origins.items() if origin.namespace == chosen.name]
        elif exact in self.origins or chosen.namespace:
            names = [exact] if exact in self.origins else []
        else:
            names = [name for name, origin in self.origins.items() if origin.name == chosen.name]
        if not names:
            raise InvalidRequest(f"{field} names a tool that is not among the tools.", field)
        return names

    def _spend(self, repeats: int, field: str) -> None:
        self._repeats += repeats
        if self._repeats > _MAX_REPEATS:
            raise InvalidRequest(
                f"{field} has too many tools for its namespaces' descriptions or its lists of names.",
                field,
            )

    def _convert(self, tools: list[ResponseTool], field: str) -> Iterator[Tool]:
        for tool in tools:
            if tool.type == "namespace":
                yield from self._members(tool, field)
            elif tool.type == SEARCH:
                if tool.execution == "client":
                    self.origins[SEARCH] = ToolName(SEARCH, SEARCH)
                    yield Tool(SEARCH, tool.description, tool.parameters)
            elif not tool.is_left_out:
                function = self._function(tool, field)
                # OpenAI calls a deferred function in a namespace of its own name, and its SDK relies on that.
                namespace = tool.name if tool.defer_loading and tool.type == "function" else None
                self.origins[function.name] = ToolName(tool.type, tool.name, namespace)
                yield function

    def _members(self, namespace: ResponseTool, field: str) -> Iterator[Tool]:
        name, description = _name_of(namespace, field), namespace.description or ""
        self._spend(len(namespace.tools or ()) * (len(name) + len(description)), field)
        for tool in namespace.tools or ():
            function = self._in_namespace(self._function(tool, field), name, description)
            self.origins[function.name] = ToolName(tool.type, tool.name, name)
            yield function

    def _function(self, tool: ResponseTool, field: str) -> Tool:
        if tool.type not in ("function", "custom"):
            raise unsupported_type(field, "a tool", tool.type)
        if tool.allowed_callers and "direct" not in tool.allowed_callers:
            raise InvalidRequest(f"{field} has a tool whose allowed_callers leave out `direct`.", field)
        if tool.type == "custom":
            function = custom_tool(_name_of(tool, field), tool.description, tool.format)
        else:
            function = Tool(_name_of(tool, field), tool.description, tool.parameters, tool.strict)
        return replace(function, deferred=self._defers and bool(tool.defer_loading))


def _name_of(tool: ResponseTool, field: str) -> str:
    if not tool.name:
        raise InvalidRequest(f"{field} has a tool of type `{tool.type}` without a name.", field)
    return tool.name
