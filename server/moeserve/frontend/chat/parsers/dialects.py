"""How each family writes its tool calls. The parser, the grammars and the prompts all work from this."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from moeserve.frontend.chat.conversation import ToolCall

THINK_START = "<think>"
THINK_END = "</think>"
FENCE = "```"
NUMBERED_PREFIX = "functions."


class CallEnvelope(Struct, frozen=True):
    """{"name": "f", "arguments": {...}}"""

    arguments_key: str = "arguments"


class Parameters(Struct, frozen=True):
    """Arguments as a tag each: start, key, one of the two key ends, the value, end."""

    start: str
    text_key_end: str  # a string follows as it is
    json_key_end: str  # if the two are the same, the tool's schema tells which follows
    end: str
    padding: str = ""  # on both sides of a value
    gap: str = "\n"  # between two parameters


class Marked(Struct, frozen=True):
    """start, name, name_end, arguments, end."""

    start: str
    name_end: str
    end: str
    parameters: Parameters | None = None  # without them, the arguments are a JSON object
    numbered: bool = False  # the name is written as "functions.f:0", which is also the call's id


class Pythonic(Struct, frozen=True):
    """f(x=1)"""


class CallBlock(Struct, frozen=True, kw_only=True):
    """opener, lead, calls with a separator between them, closer.

    White space is as the model was trained to write it. The parser takes any.
    """

    opener: str  # if empty, the block must start the reply and name a known tool
    lead: str = ""
    call: CallEnvelope | Marked | Pythonic
    separator: str = "\n"
    closer: str = ""
    one_call: bool = False  # parallel calls repeat the whole block, with the separator between

    @property
    def call_start(self) -> str:
        """What a call begins with, if that is always the same."""
        if isinstance(self.call, Marked):
            return self.call.start
        return '{"name"' if isinstance(self.call, CallEnvelope) else ""

    @property
    def first_character(self) -> str:
        """Tells apart the blocks that have the same opener, or none."""
        return (self.lead.strip() or self.call_start)[:1]


class Dialect(Struct, frozen=True):
    blocks: tuple[CallBlock, ...]  # all are understood; the first is the one we write and enforce
    text_gap: str = ""  # between a message's text and its calls
    sorts_tools: bool = False  # the model reads its tools with every object's keys in order

    @property
    def numbers_calls(self) -> bool:
        return isinstance(call := self.blocks[0].call, Marked) and call.numbered

    def ordered(self, value: Any) -> Any:
        """A tool's JSON, in the order in which the model reads it."""
        return json.loads(json.dumps(value, sort_keys=True)) if self.sorts_tools else value

    @property
    def markup(self) -> list[str]:
        """Every literal that holds a tag."""
        literals = []
        for block in self.blocks:
            literals += [block.opener, block.lead, block.closer]
            if isinstance(call := block.call, Marked):
                literals += [call.start, call.name_end, call.end]
                if form := call.parameters:
                    literals += [form.start, form.text_key_end, form.end]
        return [literal.strip() for literal in literals if "<" in literal]


def _deepseek(call: Marked, separator: str) -> Dialect:
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return Dialect((CallBlock(opener=opener, call=call, separator=separator, closer=closer),))


def _dsml(prefix: str, block: str) -> Dialect:
    parameters = Parameters(
        f'<{prefix}parameter name="', '" string="true">', '" string="false">', f"</{prefix}parameter>"
    )
    call = Marked(f'<{prefix}invoke name="', '">\n', f"\n</{prefix}invoke>", parameters)
    blocks = (CallBlock(opener=f"<{prefix}{block}>", lead="\n", call=call, closer=f"\n</{prefix}{block}>"),)
    return Dialect(blocks, text_gap="\n\n")


def _qwen(call: CallEnvelope | Marked) -> CallBlock:
    return CallBlock(opener="<tool_call>", lead="\n", call=call, closer="\n</tool_call>", one_call=True)


def _glm(gap: str) -> Dialect:
    key_end = f"</arg_key>{gap}<arg_value>"
    call = Marked("", gap, gap, Parameters("<arg_key>", key_end, key_end, "</arg_value>", gap=gap))
    block = CallBlock(opener="<tool_call>", call=call, separator=gap, closer="</tool_call>", one_call=True)
    return Dialect((block,), text_gap=gap)


def _list(opener: str, call: CallEnvelope | Pythonic, closer: str = "") -> CallBlock:
    return CallBlock(opener=opener, lead="[", call=call, separator=", ", closer="]" + closer)


HERMES = Dialect((_qwen(CallEnvelope()),), text_gap="\n")
QWEN3_XML = Dialect(
    (
        _qwen(
            Marked(
                "<function=",
                ">\n",
                "\n</function>",
                Parameters("<parameter=", ">", ">", "</parameter>", "\n"),
            )
        ),
        _qwen(CallEnvelope()),
    ),
    text_gap="\n\n",
)
GLM45 = _glm("\n")
GLM47 = _glm("")
GRANITE = Dialect((_list("<|tool_call|>", CallEnvelope()), _list("<tool_call>", CallEnvelope())))
DEEPSEEK_V3 = _deepseek(
    Marked("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"), "\n"
)
DEEPSEEK_V31 = _deepseek(Marked("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"), "")
DEEPSEEK_V32 = _dsml("｜DSML｜", "function_calls")
DEEPSEEK_V4 = _dsml("｜DSML｜", "tool_calls")
DEEPSEEK_V41 = _dsml("｜DSML｜ ", "calls")
KIMI_K2 = Dialect(
    (
        CallBlock(
            opener="<|tool_calls_section_begin|>",
            call=Marked(
                "<|tool_call_begin|>",
                "<|tool_call_argument_begin|>",
                "<|tool_call_end|>",
                numbered=True,
            ),
            separator="",
            closer="<|tool_calls_section_end|>",
        ),
    ),
    sorts_tools=True,
)
LLAMA4 = Dialect(
    (
        CallBlock(opener="", call=CallEnvelope("parameters")),
        _list("", Pythonic()),
        _list("<|python_start|>", Pythonic(), "<|python_end|>"),
        CallBlock(opener="<|python_start|>", call=CallEnvelope("parameters"), closer="<|python_end|>"),
        CallBlock(opener="<|python_start|>", lead="<|python_end|>", call=CallEnvelope("parameters")),
    )
)

# The names that --tool-call-parser takes.
DIALECTS = {
    "hermes": HERMES,
    "qwen3_json": HERMES,
    "qwen3_coder": QWEN3_XML,
    "qwen3_xml": QWEN3_XML,
    "glm45": GLM45,
    "glm47": GLM47,
    "granite": GRANITE,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V41,
    "kimi_k2": KIMI_K2,
    "llama4_json": LLAMA4,
    "llama4_pythonic": LLAMA4,
    "pythonic": LLAMA4,
}

# A template is known by the first row whose marks it all holds.
_TEMPLATE_MARKS = (
    (("｜DSML｜", " calls>"), DEEPSEEK_V41),
    (("｜DSML｜", "function_calls"), DEEPSEEK_V32),
    (("｜DSML｜",), DEEPSEEK_V4),
    (("<｜tool▁sep｜>", "```json"), DEEPSEEK_V3),
    (("<｜tool▁sep｜>",), DEEPSEEK_V31),
    (("<|tool_call_argument_begin|>",), KIMI_K2),
    (("tool_declare<|im_middle|>",), KIMI_K2),  # its first template shows no calls
    (("</arg_key><arg_value>",), GLM47),
    (("<arg_key>",), GLM45),
    (("<|tool_call|>",), GRANITE),
    (("<tool_call>", "<function="), QWEN3_XML),
    (("<|header_start|>",), LLAMA4),
)


def dialect_of_template(template: str) -> Dialect:
    """Qwen3's form is also the one we teach to a model whose template knows no tools."""
    return next((found for marks, found in _TEMPLATE_MARKS if all(m in template for m in marks)), HERMES)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(dialect: Dialect, calls: Sequence[ToolCall]) -> str:
    """The calls as the model would have written them."""
    block = dialect.blocks[0]
    written = [_write_call(block, call, number) for number, call in enumerate(calls)]
    bodies = written if block.one_call else [block.separator.join(written)]
    return block.separator.join(block.opener + block.lead + body + block.closer for body in bodies)


def _write_call(block: CallBlock, call: ToolCall, number: int) -> str:
    form = block.call
    if isinstance(form, CallEnvelope):
        return f'{{"name": {to_json(call.name)}, "{form.arguments_key}": {call.arguments}}}'
    assert isinstance(form, Marked)
    name = f"{NUMBERED_PREFIX}{call.name}:{number}" if form.numbered else call.name
    arguments = call.arguments
    if form.parameters is not None:
        arguments = form.parameters.gap.join(
            _write_parameter(form.parameters, *item) for item in json.loads(arguments).items()
        )
    return form.start + name + form.name_end + arguments + form.end


def _write_parameter(form: Parameters, key: str, value: Any) -> str:
    key_end, text = (
        (form.text_key_end, value) if isinstance(value, str) else (form.json_key_end, to_json(value))
    )
    return form.start + key + key_end + form.padding + text + form.padding + form.end
