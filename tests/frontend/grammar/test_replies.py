"""A model that picks tokens at random must still give valid replies."""

import json
import re

import jsonschema
import pytest

from moeserve.frontend.chat.conversation import (
    Chat,
    Constraint,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    join_deltas,
)
from moeserve.frontend.chat.parsers.dialects import DIALECTS, write_calls
from moeserve.ipc.protocol import SamplingParams
from tests.support.chat_model import EOS, allowed_tokens, babble, chat_format

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Any text"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "wet": {"type": "boolean"},
    },
    "required": ["city", "code", "days"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"enum": ["°C", "12", "true"]},
        "stop": {
            "type": "object",
            "properties": {"name": {"type": "string", "maxLength": 5}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["name"],
            "additionalProperties": False,
        },
    },
}
TOOLS = [Tool("weather", "", SCHEMA, strict=True), Tool("ping", strict=True)]
ARGUMENT_SCHEMAS = {"weather": SCHEMA, "ping": {"const": {}}}
FAMILIES = sorted({dialect: name for name, dialect in DIALECTS.items()}.values())
USER = [Message("user", "Go")]


@pytest.fixture(scope="module")
def hermes(tokenizer):
    return chat_format(tokenizer.folder)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tokenizer):
    return chat_format(tokenizer.folder, tool_call_parser=request.param), DIALECTS[request.param]


@pytest.fixture(scope="module")
def prepare(tokenizer):
    def prepare(model, constraint=None, thinking=False, budget=None, **fields):
        chat = Chat(USER, template_kwargs={"enable_thinking": thinking}, **fields)
        form = model.reply_format(chat, tokenizer.encode(model.render(chat), False), constraint, budget)
        stop = (tokenizer.token_id(EOS),)
        return form, SamplingParams(900, stop_token_ids=stop, grammar=form.grammar, thinking=form.thinking)

    return prepare


@pytest.fixture(scope="module")
def replies(prepare, compiler, tokenizer):
    def replies(*request, seeds=20, **fields):
        form, sampling = prepare(*request, **fields)
        hidden = tokenizer.special_ids - form.marker_ids
        finished = []
        for seed in range(seeds):
            if (tokens := babble(compiler, sampling, tokenizer, seed)) is not None:
                parser, text = form.new_parser(), tokenizer.decode([t for t in tokens if t not in hidden])
                finished.append(join_deltas(parser.feed(text) + parser.finish()))
        assert len(finished) >= seeds // 2
        return finished

    return replies


@pytest.fixture(scope="module")
def accepts(prepare, compiler, tokenizer):
    def accepts(text, *request, **fields):
        matcher = compiler.compile(prepare(*request, **fields)[1])
        rest = (text + EOS).encode()
        while rest:
            allowed = allowed_tokens(matcher.bitmasks()[0]).tolist()
            fitting = [token for token in allowed if rest.startswith(tokenizer.token_bytes[token])]
            token = max(fitting, key=lambda token: len(tokenizer.token_bytes[token]), default=None)
            if token is None:
                return False
            matcher.advance([token])
            rest = rest[len(tokenizer.token_bytes[token]) :]
        return token == tokenizer.token_id(EOS)

    return accepts


@pytest.mark.parametrize("thinking", [False, True, None])
def test_every_finished_reply_matches_its_schema(hermes, replies, thinking):
    found = replies(hermes, Constraint("json_schema", SCHEMA), thinking, seeds=40)
    for reply in found:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert any(reply.reasoning for reply in found) == (thinking is not False)
    assert len({reply.text for reply in found}) > len(found) // 2


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json_object", None, r"(?s)\{.*\}"),
        ("json_schema", '{"type": "integer", "minimum": 10, "maximum": 99}', r"[1-9][0-9]"),
        ("regex", r"\d{2}/[a-c]+", r"[0-9]{2}/[a-c]+"),
        ("choice", ["yes", 'say "no"', "🦉\n", "a\\b\x7f"], 'yes|say "no"|🦉\n|a\\\\b\x7f'),
        ("choice", [f"label {n}," for n in range(3000)], r"label \d+,"),
        ("regex", r"(\w{1,20}\s?){1,30},", r"[^,]+,"),
        (
            "json_schema",
            {"type": "object", "properties": {f"p{n}": {"const": 1} for n in range(700)}},
            r"(?s)\{.*\}",
        ),
        ("grammar", 'start: "a" item+ "}"\nitem: "x" | "y"', r"a[xy]+\}"),
        ("grammar", 'root ::= "b" [0-9] ("," [0-9])*', r"b\d(,\d)*"),
    ],
)
def test_other_constraints(hermes, replies, kind, value, pattern):
    for reply in replies(hermes, Constraint(kind, value), True, seeds=6):
        assert re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize(
    ("whitespace", "allowed"), [(None, ["", " ", "\n  "]), ("", [""]), (" ?", ["", " "])]
)
def test_the_gaps_in_json_follow_their_pattern(hermes, accepts, whitespace, allowed):
    constraint = Constraint("json_object", whitespace=whitespace)
    assert [gap for gap in ("", " ", "\n  ") if accepts(f'{{"a":{gap}1}}', hermes, constraint)] == allowed


@pytest.mark.parametrize("text", ["the weather in Paris", "<think>a</think>", "a｜DSML｜b", "🦉 é"])
def test_text_that_a_schema_or_a_choice_dictates_comes_in_its_usual_tokens(
    hermes, prepare, compiler, tokenizer, text
):
    for kind, value, expected in (
        ("choice", [text], text),
        ("json_schema", {"const": text}, json.dumps(text, ensure_ascii=False)),
    ):
        _, sampling = prepare(hermes, Constraint(kind, value))
        for seed in range(3):
            tokens = babble(compiler, sampling, tokenizer, seed)
            assert tokenizer.decode(tokens) == expected
            assert "<" in text or tokens == tokenizer.encode(expected, False)


def test_required_calls_match_their_schemas(family, replies):
    found = replies(family[0], thinking=True, tools=TOOLS, tool_choice="required", seeds=10)
    for reply in found:
        assert reply.tool_calls and not reply.text
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), ARGUMENT_SCHEMAS[call.name])
    assert {call.name for reply in found for call in reply.tool_calls} == {"weather", "ping"}


def test_a_named_tool_is_called_once(family, replies):
    for reply in replies(family[0], tools=TOOLS, tool_choice=NamedTool("weather"), seeds=4):
        assert [call.name for call in reply.tool_calls] == ["weather"]


def test_strict_tools_leave_the_model_free_to_answer_or_to_call_as_it_was_trained(family, accepts):
    model, dialect = family
    good = {"city": "Oslo\n<b>", "code": "123", "unit": "°C", "days": 3, "stops": [{"name": "a"}]}

    def calls(arguments):
        as_shown = dialect is DIALECTS["kimi_k2"]  # its prompt has the schema's keys sorted
        weather = ToolCall("", "weather", json.dumps(arguments, ensure_ascii=False, sort_keys=as_shown))
        text = write_calls(dialect, [weather, ToolCall("", "ping", "{}")]).replace(">\n\n</", ">\n</")
        # A string with a pattern is written as JSON.
        text = text.replace("ping\n\n", "ping\n").replace("<arg_value>123", '<arg_value>"123"')
        return text.replace("\n123\n", '\n"123"\n').replace('"true">123', '"false">"123"')

    assert accepts("No tool is needed <here>.", model, tools=TOOLS)
    assert accepts(calls(good), model, tools=TOOLS)
    assert not accepts(calls(good), model, tools=TOOLS, parallel_tool_calls=False)
    assert not accepts(calls({**good, "days": 15}), model, tools=TOOLS)
    if dialect.blocks[0].opener:
        assert accepts("Let me look.\n\n" + calls(good), model, tools=TOOLS)
        assert not accepts("Let me look.\n\n" + calls({**good, "unit": "K"}), model, tools=TOOLS)


def calls_text(dialect, name, arguments):
    return write_calls(dialect, [ToolCall("", name, json.dumps(arguments))])


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
READ = {"properties": {"path": STRING, "first": INTEGER, "count": INTEGER}, "required": ["path"]}
READS = {"type": "array", "items": {"type": "object", **READ}}
FIND = {
    "type": "object",
    "oneOf": [
        {"properties": {"by": {"const": "code"}, "code": STRING}, "required": ["by", "code"]},
        {"properties": {"by": {"const": "row"}, "row": INTEGER}, "required": ["by", "row"]},
    ],
}
WIDE = {"properties": {f"p{n}": INTEGER for n in range(100)}, "required": ["p70"]}


@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_is_what_the_model_meant(family, prepare, accepts, strict):
    model, dialect = family
    for schema, good, bad in [
        (READ, {"count": 5, "path": "a", "first": 9}, {"count": 5}),
        ({"properties": {"all": READS}}, {"all": [{"count": 5, "path": "a"}] * 2}, {"all": [{"count": 5}]}),
        (FIND, {"by": "code", "code": "404"}, {"by": "code", "row": 4}),
        ({"additionalProperties": INTEGER}, {"b": 1, "a": 2}, {"a": [1]}),
        (WIDE, {"p70": 1, "p99": 2}, {"p99": 2}),
    ]:
        request = {"tools": [Tool("f", None, schema, strict)], "tool_choice": "required"}
        assert accepts(text := calls_text(dialect, "f", good), model, **request)
        assert not accepts(calls_text(dialect, "f", bad), model, **request)
        parser = prepare(model, **request)[0].new_parser()
        assert json.loads(join_deltas(parser.feed(text) + parser.finish()).tool_calls[0].arguments) == good


def test_only_allowed_tools_can_be_called(family, accepts):
    model, dialect = family
    tools = [Tool(name, None, READ) for name in ("f", "g")]
    texts = ["No <call> is {needed}.", *(calls_text(dialect, tool.name, {"path": "a"}) for tool in tools)]

    def allowed(**request):
        return [accepts(text, model, tools=tools, **request) for text in texts]

    assert allowed(allowed_tools=frozenset("g")) == [True, False, True]
    assert allowed(allowed_tools=frozenset("g"), tool_choice="required") == [False, False, True]
    assert allowed(tool_choice="none") == [True, False, False]


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml"])
def test_a_loose_tool_is_never_refused_and_keeps_what_can_be_enforced(tokenizer, accepts, parser):
    model = chat_format(tokenizer.folder, tool_call_parser=parser)
    deep = {}
    for _ in range(70):
        deep = {"items": deep}
    members = [
        {"type": "integr"},
        {"pattern": r"(a)\1"},
        {"$ref": "#/x"},
        {"required": True},
        {"enum": 3},
        deep,
    ]
    schemas = [{"properties": {"a": member}} for member in members]
    schemas += [{"type": "array"}, {"properties": 3}, {"$ref": "#"}, {"properties": {"a>b": {}}}, {"not": {}}]
    tools = [Tool(f"f{number}", None, schema) for number, schema in enumerate(schemas)]
    days = {"type": "array", "uniqueItems": True, "items": {"type": "integer", "maximum": 7}}
    request = {"tools": [*tools, Tool("g", None, {"properties": {"a": days}})], "tool_choice": "required"}
    for name, value, is_allowed in [("f1", "x", True), ("g", [1, 1], True), ("g", [8], False)]:
        assert accepts(calls_text(DIALECTS[parser], name, {"a": value}), model, **request) == is_allowed


def test_a_schema_beside_tools_holds_for_the_replies_that_call_none(hermes, replies):
    found = replies(hermes, Constraint("choice", ['"yes"']), tools=TOOLS)
    assert {(reply.text, bool(reply.tool_calls)) for reply in found} == {('"yes"', False), ("", True)}


def test_markup_in_a_constrained_answer_is_not_a_call(hermes, prepare):
    text = 'Write <tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    parser = prepare(hermes, Constraint("regex", "W.*"), tools=TOOLS)[0].new_parser()
    reply = join_deltas(parser.feed(text) + parser.finish())
    assert (reply.text, reply.tool_calls) == (text, [])


NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
TAG = {"type": "tag", "begin": "<f=a>", "content": NUMBER, "end": "</f>"}


@pytest.mark.parametrize(
    ("tag", "good", "bad"),
    [
        (
            {
                "structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}],
                "triggers": ["<f="],
            },
            ["plain", "so <f=a>1</f> and <f=a>22</f>."],
            ["<f=a>x</f>", "<f=b>1</f>", "<f=a>1"],
        ),
        (
            {"format": {"type": "triggered_tags", "triggers": ["<f="], "tags": [TAG], "at_least_one": True}},
            ["<f=a>1</f> and"],
            ["plain"],
        ),
        (
            {"format": {"type": "tags_with_separator", "tags": [TAG], "separator": ";"}},
            ["", "<f=a>1</f>;<f=a>2</f>"],
            ["<f=a>1</f>,"],
        ),
        (
            {
                "format": {
                    "type": "sequence",
                    "elements": [
                        {
                            "type": "tag",
                            "begin": "<tool_call>",
                            "content": {"type": "any_text"},
                            "end": "</tool_call>",
                        },
                        {"type": "any_text"},
                        {"type": "const_string", "value": "=>"},
                        {"type": "or", "elements": [NUMBER, {"type": "regex", "pattern": "[ab]"}]},
                    ],
                }
            },
            ["<tool_call>hm</tool_call> so =>7", "<tool_call></tool_call>=>a"],
            ["<tool_call>hm</tool_call>=>c"],
        ),
    ],
)
def test_structural_tags(hermes, accepts, tag, good, bad):
    constraint = Constraint("structural_tag", json.dumps({"type": "structural_tag", **tag}))
    assert [text for text in good + bad if accepts(text, hermes, constraint)] == good


def test_text_that_a_grammar_forces_is_not_worked_out_ahead(hermes, prepare, compiler, tokenizer):
    matcher = compiler.compile(prepare(hermes, Constraint("regex", "((c{1000}){1000}){1000}"))[1])
    for _ in range(50):
        assert allowed_tokens(matcher.bitmasks()[0]).tolist() == [tokenizer.token_id("c")]
        matcher.advance([tokenizer.token_id("c")])


def test_json_cannot_be_padded_without_end(hermes, accepts):
    assert accepts('{\n    "a": 1\n}', hermes, Constraint("json_object"))
    assert not accepts("{" + " " * 200 + "}", hermes, Constraint("json_object"))
