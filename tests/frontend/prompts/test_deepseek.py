"""The expected prompts are written out from DeepSeek's published encoders."""

import pytest

from moeserve.frontend.chat.conversation import Chat, Constraint, Message, Tool, ToolCall, join_deltas
from moeserve.frontend.chat.parsers.dialects import write_calls
from moeserve.frontend.errors import InvalidRequest
from tests.support.chat_model import chat_format, write_chat_model

MARKS = {
    "^": "<｜begin▁of▁sentence｜>",
    "$": "<｜end▁of▁sentence｜>",
    "[S]": "<｜System｜>",
    "[U]": "<｜User｜>",
    "[A]": "<｜Assistant｜>",
    "@": "｜DSML｜",
}
TWO_TURNS = [
    Message("system", "S"),
    Message("user", "1"),
    Message("assistant", "A", "R"),
    Message("user", "2"),
]
CALLS = (ToolCall("a", "f", '{"x": "é", "y": [1]}'), ToolCall("b", "f", "{}"))
TOOL_ROUND = [
    *TWO_TURNS,
    Message("assistant", "", "Call.", CALLS),
    Message("tool", "second", tool_call_id="b"),
    Message("tool", "first", tool_call_id="a"),
]
INVOKES = (
    '<@invoke name="f">\n<@parameter name="x" string="true">é</@parameter>\n'
    '<@parameter name="y" string="false">[1]</@parameter>\n</@invoke>\n<@invoke name="f">\n\n</@invoke>'
)
V4_INVOKES = INVOKES.replace("\n\n", "\n")
RESULTS = "[U]<tool_result>first</tool_result>\n\n<tool_result>second</tool_result>[A]<think>"
EFFORT = "Reasoning Effort: %d (range 1-100, the higher the value, the more thorough the reasoning)\n\n"


def spelt(text):
    for mark, token in MARKS.items():
        text = text.replace(mark, token)
    return text


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("model"), template=None)
    return lambda version, *chat, **fields: chat_format(folder, f"deepseek_{version}").render(
        Chat(*chat, **fields)
    )


@pytest.mark.parametrize(
    ("version", "effort", "expected"),
    [
        ("v32", None, "^S[U]1[A]</think>A$[U]2[A]</think>"),
        ("v32", "high", "^S[U]1[A]</think>A$[U]2[A]<think>"),
        ("v4", "low", "^S[U]1[A]</think>A$[U]2[A]<think>"),
        ("v4", "none", "^S[U]1[A]</think>A$[U]2[A]</think>"),
        ("v41", None, f"^[S]{EFFORT % 75}S[U]1[A]</think>A$[U]2[A]<think>"),
        ("v41", "20", f"^[S]{EFFORT % 20}S[U]1[A]</think>A$[U]2[A]<think>"),
        ("v41", "none", "^[S]S[U]1[A]</think>A$[U]2[A]</think>"),
    ],
)
def test_earlier_reasoning_is_dropped(render, version, effort, expected):
    assert render(version, TWO_TURNS, reasoning_effort=effort) == spelt(expected)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (
            "v32",
            "\n</functions>\n[U]1[A]</think>A$[U]2[A]<think>Call.</think>\n\n"
            f"<@function_calls>\n{INVOKES}\n</@function_calls>$\n\n"
            "<function_results>\n<result>first</result>\n<result>second</result>\n</function_results>\n\n<think>",
        ),
        (
            "v4",
            "invoke tool calls.\n[U]1[A]<think>R</think>A$[U]2[A]<think>Call.</think>\n\n"
            f"<@tool_calls>\n{V4_INVOKES}\n</@tool_calls>${RESULTS}",
        ),
        (
            "v41",
            "invoke tool calls.\n[U]1[A]<think>R</think>A$[U]2[A]<think>Call.</think>\n\n"
            f"<@ calls>\n{INVOKES.replace('@', '@ ')}\n</@ calls>${RESULTS}",
        ),
    ],
)
def test_a_round_of_tool_calls(render, version, expected):
    prompt = render(version, TOOL_ROUND, [Tool("f", "Eff", {})], template_kwargs={"thinking": True})
    assert (
        "S\n\n## Tools\n\n" in prompt
        and '\n{"name": "f", "description": "Eff", "parameters": {}}\n' in prompt
    )
    assert prompt.endswith(spelt(expected))


def test_effort(render):
    assert render("v4", TWO_TURNS, reasoning_effort="max").startswith(
        spelt("^Reasoning Effort: Beyond maximum")
    )
    with pytest.raises(InvalidRequest, match="reasoning_effort"):
        render("v41", TWO_TURNS, reasoning_effort="101")


def test_a_later_system_message_stays_in_place(render):
    chat = [Message("user", "1"), Message("user", "2"), Message("system", "S")]
    assert render("v41", chat, reasoning_effort="none") == spelt("^[U]1\n\n2[S]S[A]</think>")


def test_a_reply_can_be_continued(render):
    options = {"continue_final_message": True, "reasoning_effort": "low"}
    assert render("v4", TWO_TURNS[1:3], **options) == spelt("^[U]1[A]<think>R</think>A")
    assert render("v4", [TWO_TURNS[1], Message("assistant", "", "R")], **options) == spelt("^[U]1[A]<think>R")


@pytest.mark.parametrize(
    ("version", "role", "expected"),
    [
        ("v4", "system", "^S\n\nL[U]1[A]</think>"),
        ("v4", "developer", "^S[U]1\n\nL[A]</think>"),
        ("v4", "reminder", "^S[U]1\n\n<system-reminder>\nL\n</system-reminder>[A]</think>"),
        ("v4", "latest_reminder", "^S[U]1<｜latest_reminder｜>L[A]</think>"),
        ("v41", "developer", "^[S]S[U]1[S]L[A]</think>"),
        ("v32", "system", "^S[U]1[U]L[A]</think>"),
    ],
)
def test_instructions_are_never_glued_to_their_neighbours(render, version, role, expected):
    assert render(version, [*TWO_TURNS[:2], Message(role, "L")], reasoning_effort="none") == spelt(expected)


@pytest.mark.parametrize("version", ["v32", "v4", "v41"])
def test_the_schema_of_the_reply_is_shown(render, version):
    prompt = render(version, TWO_TURNS, constraint=Constraint("json_schema", {"type": "array"}))
    assert spelt('schema to reply:\n{"type": "array"}[U]1') in prompt and "S\n\n## Response Format:" in prompt


def test_a_loaded_tool_is_listed_on_v4_and_told_in_place_on_v41(render):
    found, hidden = Tool("found", deferred=True), Tool("hidden", deferred=True)
    history = [*TOOL_ROUND[:-1], Message("tool", "found", tool_call_id="a", tools=(found,))]
    v4, v41 = (render(version, history, [Tool("f"), found, hidden]) for version in ("v4", "v41"))
    schema = '{"name": "found", "description": "", "parameters": {}}'
    assert f"{schema}\n\nYou MUST" in v4
    assert v41.endswith(spelt(f"</tool_result>[S]\n\n### Updated Tool Schemas\n\n{schema}[A]<think>"))
    assert "hidden" not in v4 + v41


@pytest.mark.parametrize(("version", "name"), [("v4", "sums__add"), ("v41", "sums::add")])
def test_a_namespaced_call_is_read_as_it_is_written(tmp_path, version, name):
    model = chat_format(write_chat_model(tmp_path, template=None), f"deepseek_{version}")
    tool = model.prompts.in_namespace(Tool("add"), "sums", "")
    call = write_calls(model.prompts.dialect, [ToolCall("", tool.name, "{}")])
    parser = model.reply_format(Chat(TWO_TURNS, [tool]), [], None, None).new_parser()
    assert [each.name for each in join_deltas(parser.feed(call) + parser.finish()).tool_calls] == [name]
