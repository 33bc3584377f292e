"""What models really write. Where the intent is plain it is a call, and otherwise text."""

import json
import random

import pytest

from moeserve.frontend.chat.conversation import ArgumentsDelta, CallStart, ToolCall, join_deltas
from moeserve.frontend.chat.parsers.dialects import DIALECTS, dialect_of_template, write_calls
from moeserve.frontend.chat.parsers.output import OutputParser, ReplyShape

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "read": {"properties": {"path": STRING, "count": INTEGER}, "required": ["path"]},
    "tag": {
        "properties": {"names": {"type": "array"}, "flags": {"type": "object"}, "on": {"type": "boolean"}}
    },
    "find": {
        "oneOf": [
            {"properties": {"by": {"const": "code"}, "key": STRING}, "required": ["by"]},
            {"properties": {"by": {"enum": ["row"]}, "key": INTEGER}, "required": ["by"]},
        ]
    },
    "set": {
        "allOf": [{"$ref": "#/$defs/named"}],
        "$defs": {
            "named": {
                "properties": {
                    "id": {"allOf": [{"type": ["string", "integer"]}, STRING]},
                    "note": {"type": ["string", "null"]},
                    "input": {"type": "object"},
                },
                "additionalProperties": STRING,
            }
        },
    },
}
FAMILIES = sorted({dialect: name for name, dialect in DIALECTS.items()}.values())
READ = {"path": "a.log", "count": 5}


def parse(dialect, reply, truncated=False, **shape):
    """Also checks that a character at a time gives the same."""
    results = []
    for pieces in ([reply], reply):
        parser = OutputParser(ReplyShape(dialect=DIALECTS[dialect], schemas=SCHEMAS, **shape))
        whole = join_deltas(
            [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish(truncated)
        )
        calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
        results.append((whole.reasoning, whole.text, calls))
    assert results[0] == results[1]
    return results[0]


def written(dialect, *calls):
    return write_calls(DIALECTS[dialect], [ToolCall("", name, json.dumps(given)) for name, given in calls])


def xml(name, **texts):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize("dialect", FAMILIES)
def test_no_part_of_a_call_comes_out_before_all_of_it(dialect):
    arguments = {"path": "line\n" * 40, "count": 5}
    reply, seen = written(dialect, ("read", arguments)), []
    for length in range(1, len(reply) + 1):
        parser = OutputParser(ReplyShape(dialect=DIALECTS[dialect], schemas=SCHEMAS))
        deltas = parser.feed(reply[:length]) + parser.finish(truncated=True)
        seen.append([json.loads(delta.text) for delta in deltas if isinstance(delta, ArgumentsDelta)])
        assert seen[-1] in ([], [arguments])
        assert sum(isinstance(delta, CallStart) for delta in deltas) == len(seen[-1])
        assert seen[-1] or join_deltas(deltas).text == reply[:length]
    assert seen[-1]


@pytest.mark.parametrize("dialect", FAMILIES)
def test_the_end_of_the_reply_stands_in_for_closing_tags(dialect):
    reply = written(dialect, ("read", READ))
    block = DIALECTS[dialect].blocks[0]
    for tag in (block.closer, getattr(block.call, "end", "")):
        reply = reply.removesuffix(tag)
        assert parse(dialect, reply) == ("", "", [("read", READ)])


@pytest.mark.parametrize("dialect", [name for name in FAMILIES if not name.startswith(("glm", "gra", "py"))])
def test_a_call_without_its_opener(dialect):
    opener = DIALECTS[dialect].blocks[0].opener
    bare = written(dialect, ("read", READ)).removeprefix(opener).lstrip()
    assert parse(dialect, f"One moment.\n\n{bare}") == ("", "One moment.", [("read", READ)])
    unknown = bare.replace("read", "other")
    assert parse(dialect, unknown) == ("", unknown, [])
    assert parse(dialect, bare, enforced=True) == ("", bare, [])


@pytest.mark.parametrize("dialect", [name for name in FAMILIES if name != "pythonic"])
def test_a_call_in_a_thought_counts_only_if_the_reply_ends_with_it(dialect):
    call, opener = written(dialect, ("read", READ)), DIALECTS[dialect].blocks[0].opener
    made = [("read", READ)]

    def thinking(reply, **options):
        return parse(dialect, reply, thought="open", **options)

    assert thinking(f"So.\n\n{call}") == thinking(f"So.\n{call}\n</think>\n") == ("So.", "", made)
    assert thinking(f"No {opener} is needed.\n</think>\n\nFour.") == (f"No {opener} is needed.", "Four.", [])
    assert thinking(f"Or {call} but no</think>Four.") == (f"Or {call} but no", "Four.", [])
    assert thinking(f"Say {call}</think>{call}") == (f"Say {call}", "", made)
    assert thinking(f"Say {call}", truncated=True) == (f"Say {call}", "", [])
    draft = call[: call.index("a.log")] + "..."
    assert thinking(f"{draft}</think>{call}") == (draft, "", made)


@pytest.mark.parametrize("dialect", FAMILIES)
def test_markup_inside_a_value_stays_there(dialect):
    inner = written(dialect, ("read", READ))
    markup = DIALECTS[dialect].markup or ["<tool_call>"]
    texts = [inner, f"Call it so:\n{inner}\nor so:\n{inner}\n", *(f"use {tag} here" for tag in markup)]
    for text in texts:
        calls = [("read", {"path": text, "count": 1}), ("read", {"count": 2, "path": text}), ("read", READ)]
        assert parse(dialect, written(dialect, *calls)) == ("", "", calls), text


@pytest.mark.parametrize("dialect", ["qwen3_xml", "deepseek_v32", "deepseek_v41", "glm45", "glm47"])
def test_a_value_that_lacks_its_closing_tag_ends_at_the_next(dialect):
    reply, form = written(dialect, ("read", READ)), DIALECTS[dialect].blocks[0].call.parameters
    end = form.padding + form.end
    for damaged in (reply.replace(end, "", 1), reply.replace(end, ""), "".join(reply.rsplit(end, 1))):
        assert parse(dialect, damaged) == ("", "", [("read", READ)])
    unclear = reply.replace(end, "", 1).replace("count", "other")
    assert parse(dialect, unclear) == ("", unclear, [])


@pytest.mark.parametrize(
    ("dialect", "reply", "name", "arguments"),
    [
        (
            "hermes",
            hermes("{'name': 'tag', 'arguments': {'on': True, 'names': (1, None,)}}"),
            "tag",
            {"on": True, "names": [1, None]},
        ),
        ("hermes", hermes('{"name": "read", "arguments": {"path": "a.log", "count": 5}'), "read", READ),
        (
            "hermes",
            hermes('{"name": "read", "arguments": {"arguments": {"path": "a.log", "count": "5"}}}'),
            "read",
            READ,
        ),
        ("hermes", hermes(json.dumps({"name": "read", "arguments": json.dumps(READ)})), "read", READ),
        (
            "hermes",
            hermes(json.dumps({"type": "function", "function": {"name": "read", "args": READ}})),
            "read",
            READ,
        ),
        ("hermes", hermes(json.dumps({"name": "functions.read", **READ})), "read", READ),
        (
            "hermes",
            hermes(r'{"name": "read", "arguments": {"path": "\d+ it\'s"}}'),
            "read",
            {"path": r"\d+ it's"},
        ),
        ("hermes", hermes('{"name": "tag", "arguments": {"names": "[1]"}}'), "tag", {"names": [1]}),
        ("hermes", hermes('{"name": "read", "arguments": {"path": 1.10}}'), "read", {"path": "1.10"}),
        ("hermes", hermes('{"name": "set", "arguments": {"input": {"id": 1}}}'), "set", {"input": {"id": 1}}),
        ("granite", '<|tool_call|>{"name": "read", "arguments": {"path": "a"}}', "read", {"path": "a"}),
        ("qwen3_xml", hermes(json.dumps({"name": "read", "arguments": READ})), "read", READ),
        ("qwen3_xml", hermes(f"<function=read>\n{json.dumps(READ)}\n</function>"), "read", READ),
        ("qwen3_xml", xml("read", **READ).replace("</function>\n", ""), "read", READ),
        ("qwen3_xml", xml("read", arguments=json.dumps(READ)), "read", READ),
        (
            "qwen3_xml",
            xml("tag", names="['a', 'b\nc']", flags="{'x': True}", on="TRUE"),
            "tag",
            {"names": ["a", "b\nc"], "flags": {"x": True}, "on": True},
        ),
        ("qwen3_xml", xml("find", key=7, by="code"), "find", {"by": "code", "key": "7"}),
        ("qwen3_xml", xml("find", key=7, by="row"), "find", {"by": "row", "key": 7}),
        (
            "qwen3_xml",
            xml("set", id=7, other="true", note='"hi"'),
            "set",
            {"id": "7", "other": "true", "note": '"hi"'},
        ),
        (
            "deepseek_v4",
            written("deepseek_v4", ("read", {"path": 7, "count": "5"})),
            "read",
            {"path": "7", "count": 5},
        ),
        ("deepseek_v4", written("deepseek_v4", ("read", READ)).replace(' string="true"', ""), "read", READ),
        ("deepseek_v4", written("deepseek_v4", ("read", {"input": READ})), "read", READ),
        ("kimi_k2", written("kimi_k2", ("read", READ)).replace("functions.", ""), "read", READ),
        ("glm47", "<tool_call>tag</tool_call>", "tag", {}),
        ("pythonic", "[read(path='''a\nb''', count=5,)]", "read", {"path": "a\nb", "count": 5}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_plain_intent_is_a_call(dialect, reply, name, arguments):
    assert parse(dialect, reply) == ("", "", [(name, arguments)])


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("hermes", hermes('{"name": "read", "arguments": {"path": "' + "x" * 200 + '" oops}}')),
        ("hermes", hermes('{"name": "read", "arguments": {"path": "a"}}, "count": 5}}')),
        ("hermes", hermes('{"name": "read", "arguments": {"path": "a"}, "count": 5}')),
        ("hermes", hermes('{"name": "read", "arguments": {"path": "print("}} x")"}}')),
        ("hermes", hermes(r'{"name": "read", "arguments": {"path": "C:\new\dir"}}')),
        ("hermes", '{"name": "read", "arguments": {"path": "a"}}'),
        ("deepseek_v31", written("deepseek_v31", ("read", READ)).replace('log"', 'log"}')),
        ("qwen3_xml", "<tool_call>\n<function=read>\n<parameter=path>\nhalf a val"),
        ("qwen3_xml", "<tool_call>\n<function=read>\n<parameter=count>\n5\n</parameter>"),
        ("qwen3_xml", xml("read", **READ).replace("count", "path")),
        ("qwen3_xml", "Write <function=read></function> to call it."),
        ("glm47", "The <tool_call> tag starts a call, and </tool_call> ends it."),
    ],
    ids=lambda value: value[-30:],
)
def test_an_unclear_intent_is_text(dialect, reply):
    assert parse(dialect, reply) == ("", reply, [])


@pytest.mark.parametrize("dialect", ["qwen3_xml", "deepseek_v4", "glm47"])
def test_random_markup_never_loses_a_reply_or_depends_on_its_cuts(dialect):
    rng = random.Random(0)
    call = written(dialect, ("read", READ))
    pieces = [*DIALECTS[dialect].markup, call, call[: call.index("a.log")], "x", "\n", "</think>"]
    for _ in range(100):
        reply = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        _, text, calls = parse(dialect, reply, truncated=rng.random() < 0.3)
        assert calls or text == reply
        parse(dialect, reply, thought="open")


def test_numbers_keep_their_digits():
    arguments = '{"count": 123456789012345678901234567890,"x":0.10000000000000000001}'
    parser = OutputParser(ReplyShape(dialect=DIALECTS["hermes"], schemas=SCHEMAS))
    [call] = join_deltas(parser.feed(hermes(f'{{"name": "read", "arguments": {arguments}}}'))).tool_calls
    assert call.arguments == arguments


@pytest.mark.parametrize(("name", "gap"), [("glm47", ""), ("glm45", "\n")])
def test_glm_is_known_by_its_template(name, gap):
    template = f"<tool_call>{{{{ name }}}}{gap}<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>"
    assert dialect_of_template(template) is DIALECTS[name]
