"""The tools of a Messages request."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from moeserve.api.http.call import encode_json
from moeserve.api.http.content import unsupported_type
from moeserve.api.http.toolset import ToolSet
from moeserve.frontend.chat.conversation import NamedTool, Tool, ToolChoice
from moeserve.frontend.errors import InvalidRequest


class InputTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_search(self) -> bool:
        return (self.type or "").startswith("tool_search_tool_")

    def convert(self, field: str) -> Tool:
        # Anthropic runs its own tools, or trained its models on them, so they come without a schema.
        if self.input_schema is None and self.type not in (None, "custom"):
            raise unsupported_type(field, "a tool", self.type or "")
        if self.allowed_callers and "direct" not in self.allowed_callers:
            raise InvalidRequest(f"{field} has a tool whose allowed_callers leave out `direct`.", field)
        examples = [
            f"Example input: {encode_json(example).decode()}" for example in self.input_examples or ()
        ]
        description = "\n".join([self.description or "", *examples]) if examples else self.description
        return Tool(self.name or "", description, self.input_schema, self.strict, bool(self.defer_loading))


def declared_tools(tools: list[InputTool]) -> ToolSet:
    """In place of a search that Anthropic's servers would run, every tool is shown from the start."""
    converted = [tool.convert("tools") for tool in tools if not tool.is_search]
    searched_here = len(converted) < len(tools)
    return ToolSet(replace(tool, deferred=False) if searched_here else tool for tool in converted)


class ToolRule(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def convert(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type `tool` needs a name.", "tool_choice")
        return NamedTool(self.name)
