"""The blocks of a Messages request's turns, and the messages that they make."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from moeserve.api.http.anthropic.tools import InputTool
from moeserve.api.http.call import encode_json
from moeserve.api.http.content import (
    ContentPart,
    Media,
    Part,
    Transcript,
    join_parts,
    unpack_thought,
)
from moeserve.api.http.toolset import ToolSet
from moeserve.frontend.chat.conversation import Message, Role, Tool, ToolCall
from moeserve.frontend.errors import InvalidRequest

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_CLIENT_RESULTS = ("tool_result", "mcp_tool_result")
_SKIPPED = ("redacted_thinking", "fallback", "compaction")  # only the last compaction counts


class Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[InputBlock] | None" = None


class Transformations(Struct):
    oversized_image: Literal["downsize", "error"] | None = None


class ToolChange(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: InputTool | None = None


class InputBlock(ContentPart):
    """Its type says which of the other fields it has."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Any = None  # text, blocks, or what one of Anthropic's own tools gave
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    source: str | Source | None = None
    transformations: Transformations | None = None
    title: str | None = None
    context: str | None = None
    citations: list[Any] | dict[str, Any] | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    tool_changes: "list[InputBlock] | None" = None
    tabs: list[Any] | None = None
    state_changes: list[Any] | None = None

    def parts(self) -> list[Part]:
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            raise InvalidRequest("messages asks for `citations`, which are not supported.", "messages")
        source = self.source
        match self.type:
            case "document" if isinstance(source, Source) and source.type in ("text", "content"):
                body = source.data if source.type == "text" else source.content
                return [*filter(None, (self.title, self.context)), *_parts(body)]
            case "image" if isinstance(source, Source):
                is_inline = source.type == "base64" and source.data is not None
                url = f"data:;base64,{source.data}" if is_inline else source.url
                return [Media("image", url, may_shrink=self.transformations != Transformations("error"))]
            case "search_result":
                place = source if isinstance(source, str) else None
                return [*filter(None, (self.title, place)), *_parts(self.content)]
            case "tool_reference":
                return [self.tool_name or ""]
            case "browser_state":
                return [encode_json({"tabs": self.tabs, "state_changes": self.state_changes}).decode()]
        return [self.read("messages")]


class TurnConfig(Struct):
    effort: str | int | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


def messages_of(turns: list[InputMessage], tools: ToolSet) -> list[Message]:
    contents = [_blocks(turn.content) for turn in turns]
    # A compaction without content had failed.
    summaries = [
        block for blocks in contents for block in blocks if block.type == "compaction" and block.content
    ]
    history = _History(tools, summaries[-1] if summaries else None)
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, (turn, blocks) in enumerate(zip(turns, contents, strict=True)):
        cleared = turn.clear_at == "next_user_message" and index < last_user
        shown = [block for block in blocks if block.type != "text"] if cleared else blocks
        history.add_turn("reminder" if turn.role == "system" else turn.role, shown)
    return history.transcript.finish()


class _History:
    """Each tool result becomes a message of its own. The turn's other blocks gather into one."""

    def __init__(self, tools: ToolSet, last_summary: InputBlock | None) -> None:
        self._last_summary = last_summary
        self.transcript = Transcript("messages")
        self._tools = tools
        self._parts: list[Part] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        self._loaded: list[Tool] = []

    def add_turn(self, role: Role, blocks: list[InputBlock]) -> None:
        for block in blocks:
            self._add_block(role, block)
        stands_alone = not any(_is_result(block) or block is self._last_summary for block in blocks)
        self._flush(role, even_if_empty=role != "reminder" and stands_alone)

    def _add_block(self, role: Role, block: InputBlock) -> None:
        if _is_result(block):
            if role == "assistant":  # Anthropic's servers ran the tool in mid-turn
                self._flush(role)
            self._add_result(block)
        elif block.type in _CALLS:
            self._calls.append(
                ToolCall(block.id or "", block.name or "", encode_json(block.input or {}).decode())
            )
        elif block.type == "thinking":
            self._thoughts.append(block.thinking or unpack_thought(block.signature))
        elif block.type in ("tool_addition", "tool_removal"):
            self._change_tools(block)
        elif block is self._last_summary:
            self._start_from_summary(block)
        elif block.type not in _SKIPPED:
            self._parts += block.parts()

    def _add_result(self, block: InputBlock) -> None:
        if block.type in _CLIENT_RESULTS:
            inner = _blocks(block.content)
            parts = [part for each in inner for part in each.parts()]
            names = [each.tool_name or "" for each in inner if each.type == "tool_reference"]
        else:
            parts, names = [encode_json(_readable(block.content)).decode()], []
        self.transcript.add(
            "tool",
            parts,
            tool_call_id=block.tool_use_id,
            tools=tuple(tool for name in names for tool in self._tools.load(name)),
            failed=bool(block.is_error) or block.status == "failed",
        )

    def _change_tools(self, block: InputBlock) -> None:
        if block.tool is None:
            raise InvalidRequest(f"messages has a `{block.type[:60]}` block without its tool.", "messages")
        name = block.tool.name or ""
        if block.type == "tool_removal":
            self._tools.remove(name)
            self._parts.append(f"The tool {name} can no longer be called.")
        elif block.tool.definition:
            self._loaded += self._tools.define(block.tool.definition.convert("messages"))
        else:
            self._loaded += self._tools.load(name)

    def _start_from_summary(self, block: InputBlock) -> None:
        """A compaction stands for all that came before it."""
        loaded = [tool for message in self.transcript.messages for tool in message.tools] + self._loaded
        self.transcript = Transcript("messages")
        self._parts, self._thoughts, self._calls, self._loaded = _parts(block.content), [], [], loaded
        for change in block.tool_changes or ():
            self._change_tools(change)
        self._flush("user")

    def _flush(self, role: Role, even_if_empty: bool = False) -> None:
        if even_if_empty or self._parts or self._thoughts or self._calls or self._loaded:
            thought = "\n".join(self._thoughts) or None
            calls, loaded = tuple(self._calls), tuple(self._loaded)
            self.transcript.add(role, self._parts, reasoning=thought, tool_calls=calls, tools=loaded)
        self._parts, self._thoughts, self._calls, self._loaded = [], [], [], []


def _is_result(block: InputBlock) -> bool:
    return block.type.endswith("tool_result")


def _blocks(content: Any) -> list[InputBlock]:
    if content is None or isinstance(content, str):
        return [InputBlock(text=content)] if content else []
    if isinstance(content, list) and all(isinstance(block, InputBlock) for block in content):
        return content
    try:
        return msgspec.convert(content, list[InputBlock])
    except msgspec.ValidationError as error:
        raise InvalidRequest(
            f"messages has a block whose content is wrong: {str(error)[-300:]}.", "messages"
        ) from None


def _parts(content: Any) -> list[Part]:
    return [part for block in _blocks(content) for part in block.parts()]


def _readable(value: Any) -> Any:
    """The result of one of Anthropic's own tools, without what only its servers can read."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("document", "image"):
        return join_parts(_parts([value]))
    opaque = ("encrypted_", "cache_control")
    return {key: _readable(item) for key, item in value.items() if not key.startswith(opaque)}
