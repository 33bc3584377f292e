import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeserve.frontend.chat.conversation import TextDelta, join_deltas
from moeserve.frontend.chat.parsers.dialects import DIALECTS
from moeserve.frontend.chat.parsers.output import OutputParser, ReplyShape

SCHEMAS = {
    "add": {"properties": {"a": {"type": "integer"}, "b": {"type": "number"}}},
    "note": {
        "properties": {
            "text": {"type": "string"},
            "tags": {"type": "array"},
            "pin": {"type": "boolean"},
            "zip": {"$ref": "#/$defs/zip"},
            "due": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "$defs": {"zip": {"type": "string"}},
    },
}
TEXT = 'a "b" </c>\n🦉'
CALLS = [("add", {"a": 2, "b": 5}), ("note", {"text": TEXT, "tags": ["x"], "pin": True})]
ADD, NOTE = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)


def dsml(block, space=""):
    text = (
        f'<@{block}>\n<@invoke name="add">\n<@parameter name="a" string="false">2</@parameter>\n'
        '<@parameter name="b" string="false">5</@parameter>\n</@invoke>\n<@invoke name="note">\n'
        f'<@parameter name="text" string="true">{TEXT}</@parameter>\n'
        '<@parameter name="tags" string="false">["x"]</@parameter>\n'
        f'<@parameter name="pin" string="false">true</@parameter>\n</@invoke>\n</@{block}>'
    )
    return text.replace("@", "｜DSML｜" + space)


# Written out from the publishers' templates, not by the code under test.
SAMPLES = [
    (
        "hermes",
        f'<tool_call>\n{{"name": "add", "arguments": {ADD}}}\n</tool_call>\n'
        f'<tool_call>{{"arguments": {NOTE}, "name": "note"}}</tool_call>',
    ),
    (
        "granite",
        f'<|tool_call|>[{{"name": "add", "arguments": {ADD}}}, {{"name": "note", "arguments": {NOTE}}}]',
    ),
    ("granite", f'<tool_call> [{{"arguments":{ADD},"name":"add"}},\n{{"name":"note","arguments":{NOTE}}}]'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n5\n</parameter>\n"
        f"</function>\n</tool_call>\n<tool_call>\n<function=note>\n<parameter=text>\n{TEXT}\n</parameter>\n"
        '<parameter=tags>\n["x"]\n</parameter>\n<parameter=pin>True</parameter>\n</function>\n</tool_call>',
    ),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{ADD}\n```"
        f"<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n```json\n{NOTE}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{ADD}<｜tool▁call▁end｜>"
        f"<｜tool▁call▁begin｜>note<｜tool▁sep｜>{NOTE}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    *(
        (
            name,
            (
                "<tool_call>add@<arg_key>a</arg_key>@<arg_value>2</arg_value>@<arg_key>b</arg_key>@"
                "<arg_value>5</arg_value>@</tool_call>@<tool_call>note@<arg_key>text</arg_key>@"
                f'<arg_value>{TEXT}</arg_value>@<arg_key>tags</arg_key>@<arg_value>["x"]</arg_value>@'
                "<arg_key>pin</arg_key>@<arg_value>true</arg_value>@</tool_call>"
            ).replace("@", gap),
        )
        for name, gap in (("glm45", "\n"), ("glm47", ""))
    ),
    ("deepseek_v32", dsml("function_calls")),
    ("deepseek_v4", dsml("tool_calls")),
    ("deepseek_v41", dsml("calls", " ")),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{ADD}"
        f"<|tool_call_end|><|tool_call_begin|>functions.note:1<|tool_call_argument_begin|>{NOTE}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("pythonic", f"<|python_start|>[add(a=2, b=5), note(text={TEXT!r}, tags=['x'], pin=True)]<|python_end|>"),
    ("pythonic", f"[add(a=2, b=5), note(text={json.dumps(TEXT, ensure_ascii=False)}, tags=['x'], pin=true)]"),
    ("pythonic", f'{{"name": "add", "parameters": {ADD}}}\n{{"name": "note", "parameters": {NOTE}}}'),
    *(
        ("pythonic", form % f'{{"name": "add", "parameters": {ADD}}}{{"name": "note", "parameters": {NOTE}}}')
        for form in ("<|python_start|>%s<|python_end|>", "<|python_start|><|python_end|>%s")
    ),
]
each_sample = pytest.mark.parametrize(("dialect", "sample"), SAMPLES, ids=[name for name, _ in SAMPLES])
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def deltas_of(pieces, dialect=None, truncated=False, **shape):
    parser = OutputParser(ReplyShape(dialect=DIALECTS.get(dialect), schemas=SCHEMAS, **shape))
    return [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish(truncated)


def parse(pieces, dialect=None, **shape):
    reply = join_deltas(deltas_of(pieces, dialect, **shape))
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@each_sample
def test_every_cut_gives_the_same_calls(dialect, sample):
    before = "Let me see." if sample.startswith("<") else ""
    reply = f"<think>\nhmm\n</think>\n\n{before}\n\n{sample}"
    whole = parse([reply], dialect, thought="possible")
    assert (*whole[:2], loaded(whole[2])) == ("hmm", before, CALLS)
    assert parse(reply, dialect, thought="possible") == whole
    for cut in range(len(reply)):
        assert parse([reply[:cut], reply[cut:]], dialect, thought="possible") == whole


@each_sample
@quick
@given(data=st.data())
def test_damaged_replies_parse_alike_however_they_are_cut(dialect, sample, data):
    reply = "so</think>" + sample.replace("🦉", "🦉" * data.draw(st.sampled_from([1, 200])))
    for _ in range(data.draw(st.integers(0, 3))):
        start, source = (data.draw(st.integers(0, len(reply))) for _ in range(2))
        filler = data.draw(
            st.text('"\\{}[]()<>,: \n\x00é', max_size=3) | st.just(reply[source : source + 40])
        )
        reply = reply[:start] + filler + reply[start + data.draw(st.sampled_from([0, 1, 7, 1000])) :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=12)))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    shape = {"thought": "open", "enforced": data.draw(st.booleans())}

    whole = parse([reply], dialect, **shape)
    assert parse(pieces, dialect, **shape) == whole
    assert parse(reply, dialect, **shape) == whole
    for _, arguments in whole[2]:
        assert isinstance(json.loads(arguments), dict)
    if not whole[2] and reply.startswith("so</think>"):
        assert whole[1] == reply.removeprefix("so</think>").lstrip("\n")


@each_sample
def test_a_reply_cut_short_loses_nothing(dialect, sample):
    for length in range(len(sample)):
        _, text, calls = parse([sample[:length]], dialect, truncated=True)
        assert loaded(calls) == CALLS[: len(calls)]
        assert sample[:length].endswith(text) if calls else text == sample[:length]


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("hermes", 'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": }}\n</tool_call> Done.'),
        ("hermes", '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
        ("hermes", "The <tool_call> tag starts a call.\n"),
        ("pythonic", "[1, 2] is a list"),
        ("pythonic", "[print(x=1)]"),
        ("pythonic", "[add(a=open('x'))]"),
        ("pythonic", "[add(a=" + "[" * 5000 + "]" * 5000 + ")]"),
        ("pythonic", '{"name": "Ada", "born": 1815}'),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_comes_back_as_text(dialect, reply):
    assert parse(reply, dialect) == ("", reply, [])


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("granite", f'<tool_call>[{{"arguments": {ADD}, "name": "add"}}}}]'),
        ("hermes", f'<tool_call>\n{{"name": "add", "arguments": {ADD}}}}}\n</tool_call>'),
    ],
)
def test_a_spare_brace_after_a_call_is_not_text(dialect, reply):
    assert parse(reply, dialect) == ("", "", [("add", ADD)])


@pytest.mark.parametrize("length", [1, 300])
def test_unescaped_lines_do_not_break_a_call(length):
    lines = "x" * length + "\r\n\ty\n"
    reply = f'<tool_call>{{"name": "note", "arguments": {{"text": "{lines}"}}}}</tool_call>'
    _, text, calls = parse(reply, "hermes")
    assert (text, loaded(calls)) == ("", [("note", {"text": lines})])


def test_a_broken_call_does_not_swallow_the_next():
    broken = '<tool_call>{"name": "add", "arguments": {"a": 2</tool_call>'
    assert parse(broken + '\n<tool_call>{"name": "add"}</tool_call>', "hermes") == (
        "",
        broken,
        [("add", "{}")],
    )


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("zip", "01234", "01234"),
        ("zip", "1234", "1234"),
        ("text", "\n  null\n", "\n  null\n"),
        ("due", "None", None),
        ("due", "2027", "2027"),
        ("pin", "maybe", "maybe"),
        ("unknown", '{"a": 1}', {"a": 1}),
        ("unknown", "NaN", "NaN"),
    ],
)
def test_untyped_values_take_their_type_from_the_schema(key, text, value):
    reply = (
        f"<tool_call>\n<function=note>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert loaded(parse(reply, "qwen3_coder")[2]) == [("note", {key: value})]


@pytest.mark.parametrize(
    ("thought", "reply", "reasoning", "text"),
    [
        ("open", "hmm</think>Four", "hmm", "Four"),
        ("open", "<think>\nhmm\n\nso\n</think>\n\n Four\n", "hmm\n\nso", " Four\n"),
        ("open", "never ends </thi", "never ends </thi", ""),
        ("possible", "\n<thin ice", "", "\n<thin ice"),
        ("possible", "Use <think> and </think>.", "", "Use <think> and </think>."),
        ("none", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thought, reply, reasoning, text):
    assert parse(reply, thought=thought) == parse([reply], thought=thought) == (reasoning, text, [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert loaded(parse(SAMPLES[0][1], "hermes", parallel_calls=False)[2]) == CALLS[:1]


def test_call_ids_are_distinct_and_kimi_keeps_its_own():
    assert len({call.id for call in join_deltas(deltas_of(SAMPLES[0][1], "hermes")).tool_calls}) == 2
    calls = join_deltas(deltas_of(dict(SAMPLES)["kimi_k2"], "kimi_k2")).tool_calls
    assert [call.id for call in calls] == ["functions.add:0", "functions.note:1"]


def test_text_is_not_held_back_for_long():
    parser = OutputParser(ReplyShape(thought="possible", dialect=DIALECTS["hermes"]))
    assert parser.feed("a <tool") == [TextDelta("a")]
    assert parser.feed("box") == [TextDelta(" <toolbox")]
