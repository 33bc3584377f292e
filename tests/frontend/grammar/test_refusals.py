import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import Chat, Constraint, Message, Tool
from moeserve.frontend.chat.grammar import checker
from moeserve.frontend.errors import InvalidRequest
from tests.support.chat_model import chat_format

LINKS = 5000
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(LINKS)} | {str(LINKS): {}},
}


@pytest.fixture(scope="module")
def model(tokenizer):
    return chat_format(tokenizer.folder, tool_call_parser="qwen3_xml")


def grammar(model, kind, value):
    return model.reply_format(None, [1], Constraint(kind, value, "the_field"), None).grammar


def nested(levels):
    schema = {}
    for _ in range(levels - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("json_schema", {"type": "integr"}, "integr"),
        ("json_schema", {"type": "string", "pattern": "([a-z"}, "unclosed"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (
            "json_schema",
            {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
            "uniqueItems",
        ),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ("json_schema", {"type": "string", "pattern": "(?<!a)b"}, "looks behind"),
        ("json_schema", {"type": "string", "pattern": "^.(?=.*a.{30}$)"}, "too complex"),
        ("json_schema", {"type": "array", "contains": {"const": 1}}, "contains"),
        ("json_schema", {"$ref": "urn:elsewhere"}, "elsewhere"),
        ("json_schema", {"$ref": "#"}, "cannot be enforced"),
        ("json_schema", CHAIN, "nest too deeply"),
        ("json_schema", "{", "truncated"),
        ("json_schema", "[" * 100_000, "recursion"),
        ("json_schema", None, "must be a JSON object"),
        ("regex", "([a-z", "cannot be enforced"),
        ("regex", 7, "must be a string"),
        ("choice", [], "list of strings"),
        ("choice", ["a", 1], "list of strings"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "root ::= (", "GBNF"),
        ("grammar", "start: <|no_such_token|>", "no_such_token"),
        ("structural_tag", {}, "structures"),
        ("structural_tag", {"format": {"type": "unheard_of"}}, "unheard_of"),
        ("structural_tag", {"structures": [{"begin": "a", "end": "b"}], "triggers": ["c"]}, "triggers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_and_the_next_grammar_compiles(model, kind, value, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        grammar(model, kind, value)
    assert refusal.value.field == "the_field"
    assert grammar(model, "choice", [str(value)[:30]])


def test_depth_limit(model):
    assert grammar(model, "json_schema", nested(64))
    for schema in (nested(65), json.dumps(nested(65))):
        with pytest.raises(InvalidRequest, match="--max-schema-depth"):
            grammar(model, "json_schema", schema)


def test_size_limit(model):
    filler = Limits().max_schema_bytes - len('{"title":""}')
    assert grammar(model, "json_schema", {"title": "x" * filler})
    with pytest.raises(InvalidRequest, match="--max-schema-bytes"):
        grammar(model, "json_schema", {"title": "x" * (filler + 1)})


def test_a_grammar_is_checked_while_slow_ones_hold_every_child(tokenizer, monkeypatch):
    stuck, released = threading.Semaphore(0), threading.Event()

    def problem(self, grammar, seconds, problem=checker._Child.problem):
        if "slow" in grammar:
            stuck.release()
            assert released.wait(60)
        return problem(self, grammar, seconds)

    monkeypatch.setattr(checker._Child, "problem", problem)
    monkeypatch.setattr(checker, "_PATIENCE_SECONDS", 0.01)
    model = chat_format(tokenizer.folder)
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(grammar, model, "regex", f"slow{n}") for n in range(2)]
        assert all(stuck.acquire(timeout=60) for _ in slow)
        assert grammar(model, "regex", "quick") and not any(future.done() for future in slow)
        released.set()


def test_time_limit(tokenizer):
    hurried = chat_format(tokenizer.folder, limits=Limits(max_grammar_seconds=0.001))
    with pytest.raises(InvalidRequest, match="--max-grammar-seconds"):
        grammar(hurried, "regex", "a?" * 200_000)


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "array"},
        {"properties": 3},
        {"required": [{}]},
        {"$ref": "#/nowhere"},
        {"properties": {"a>b": {}}},
        {"properties": {"a": {"type": "integr"}}},
        {"properties": {"a": {}}, "minProperties": 1},
    ],
    ids=str,
)
def test_a_strict_tool_that_cannot_be_enforced_is_refused(model, parameters):
    with pytest.raises(InvalidRequest) as refusal:
        model.reply_format(Chat([Message("user")], [Tool("f", None, parameters, True)]), [1], None, None)
    assert refusal.value.field == "tools"


def test_a_tool_that_is_not_strict_may_use_keywords_that_are_not_enforced(model):
    tool = Tool("f", None, {"properties": {"a": {"type": "array", "uniqueItems": True}}})
    assert model.reply_format(Chat([Message("user")], [tool], "required"), [1], None, None).grammar
    assert model.reply_format(Chat([Message("user")], [tool], "auto"), [1], None, None).grammar is None
