"""A schema's grammar must judge values as the jsonschema package does, and patterns as `re` does."""

import datetime
import json
import random
import re
from itertools import product
from pathlib import Path

import jsonschema
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moeserve.frontend.chat.conversation import Constraint
from moeserve.frontend.chat.grammar.lark import Lark, SpecialTokens
from moeserve.frontend.chat.schema import patterns
from moeserve.frontend.chat.schema.errors import Budget, Unenforceable
from moeserve.frontend.chat.schema.rewriting import rewrite
from moeserve.frontend.errors import InvalidRequest
from moeserve.ipc.grammar import PARSER_LIMITS
from tests.support.chat_model import chat_format

SAMPLES = Path(__file__).parents[4] / "shared/cases/schemas"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
AB = {"type": "object", "properties": {"a": {}, "b": {}}}
VALUES = [
    *(None, True, False, 0, 1, 2, 7, 1.5, "", "a", "b", "ab", "-a", "a..b"),
    *([], [1], ["a"], ["a", "b"], ["b", "a"], ["a", "a"], [1, "a"]),
    *({}, {"a": 1}, {"a": "a"}, {"a": "b"}, {"b": 1}, {"b": "a"}, {"a": 1, "b": 1}, {"a": "a", "b": 2}),
    {"a": {"a": 1}},
]


@pytest.fixture(scope="module")
def judge(tokenizer):
    vocabulary = LLTokenizer((tokenizer.folder / "tokenizer.json").read_text())

    def judge(schema, values):
        """The values that the grammar allows."""
        lark = Lark(SpecialTokens({}))
        grammar = lark.finish(lark.json(rewrite(schema, False, lark.budget)))
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        if matcher.is_error():
            raise Unenforceable(matcher.get_error())

        def allows(value):
            copy, tokens = matcher.deep_copy(), vocabulary.tokenize_str(json.dumps(value, ensure_ascii=False))
            return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()

        return [value for value in values if allows(value)]

    return judge


def valid(schema, values):
    validator = jsonschema.validators.validator_for(schema)(schema)
    return [value for value in values if validator.is_valid(value)]


def tagged(tag):
    return {"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "starts_with", "pattern": "^a"},
        {"type": "string", "pattern": r"^(?!-)(?!.*\.\.)(?=.*b)[a-z.-]+$"},
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        {"type": "object", "propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": {"enum": ["a"]}}},
        {"type": "object", "propertyNames": {"pattern": "^(?!a)"}},
        {"type": "object", "propertyNames": {"type": "string", "minLength": 2}},
        {"type": "object", "properties": {"a": {"not": {}}}},
        {"not": {"enum": ["a", 1, None, True]}},
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        {"type": "array", "uniqueItems": False},
        {
            "oneOf": [{"$ref": "#/$defs/0"}, {"$ref": "#/$defs/1"}],
            "$defs": {"0": tagged("a"), "1": tagged("b")},
        },
        {**AB, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {
            "allOf": [
                {**AB, "required": ["a"]},
                {"oneOf": [{"properties": {"a": t}} for t in (STRING, INTEGER)]},
            ]
        },
        {"type": "integer", "oneOf": [{"minimum": 1}, {"maximum": 2}]},
        {"type": "array", "oneOf": [{"items": STRING}, {"items": INTEGER}]},
        {**AB, "if": tagged("a"), "then": {"required": ["b"]}, "else": {"properties": {"b": STRING}}},
        {**AB, "dependentRequired": {"a": ["b"]}},
        {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        {
            "$id": "urn:tree",
            "properties": {"a": {"anyOf": [INTEGER, {"$ref": "urn:tree#/$defs/x"}]}},
            "$defs": {"x": AB},
        },
        {"items": {"$ref": "#leaf"}, "$defs": {"x": {"$anchor": "leaf", **STRING}}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [INTEGER], "additionalItems": False},
    ],
    ids=lambda schema: json.dumps(schema)[:70],
)
def test_a_rewritten_schema_allows_exactly_the_same(judge, schema):
    assert repr(judge(schema, VALUES)) == repr(valid(schema, VALUES))


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    leaves = [
        lambda: {"type": rng.sample(["null", "boolean", "number", "string", "array", "object"], 2)},
        lambda: {"enum": rng.sample(VALUES[:12], 3)},
        lambda: {"required": rng.sample("ab", 1)},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "minLength", "maxItems"]): 1},
        lambda: {"pattern": rng.choice(["^a", "b$"])},
        lambda: {"additionalProperties": False},
        lambda: INTEGER,
    ]
    branches = [
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {rng.choice(["not", "items", "additionalProperties"]): inner()},
        lambda: {"properties": {rng.choice("ab"): inner()}},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    return rng.choice(leaves + branches * 3 * bool(depth))() | rng.choice([dict, dict, *leaves])()


def test_no_rewriting_allows_an_invalid_value(judge):
    rng, allowed = random.Random(0), 0
    for _ in range(300):
        schema = random_schema(rng, 3)
        try:
            found = judge(schema, VALUES)
        except Unenforceable:
            continue
        assert valid(schema, found) == found, schema
        allowed += len(found)
    assert allowed > 1500


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", ".", "[^a]", r"[\w-]", "-", "$", "^"])
    one, other = (random_pattern(rng, rng.randrange(depth)) for _ in range(2))
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?={}){}", "(?!{}){}", "^(?!{}){}", "({})*{}", "({}){{1,2}}{}"]
    return rng.choice(forms).format(one, other)


def test_patterns_keep_their_meaning_without_look_aheads():
    rng = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in product("ab-", repeat=length)]

    def matching(*rust_patterns):
        python = [re.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", p) for p in rust_patterns]
        return {text for text in texts if all(re.search(pattern, text) for pattern in python)}

    for _ in range(120):
        pattern = random_pattern(rng, 4)
        plain = patterns.enforceable_patterns(pattern, Budget())
        assert not any("(?=" in part or "(?!" in part for part in plain)
        assert matching(*plain) == matching(pattern), pattern
        assert matching(patterns.complement(pattern, Budget())) == set(texts) - matching(pattern), pattern


def test_only_dates_that_exist_are_allowed(judge):
    def exists(text):
        try:
            return bool(datetime.date.fromisoformat(text))
        except ValueError:
            return False

    dates = [f"{year:04}-02-29" for year in (0, 4, 100, 400, *range(1896, 2104))]
    dates += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]
    real = list(filter(exists, dates))
    assert judge({"format": "date"}, dates) == real
    assert judge({"format": "date-time"}, [f"{d}T23:59:59Z" for d in dates]) == [
        f"{d}T23:59:59Z" for d in real
    ]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"format": "regex"},
            ["^[a-z0-9_-]{3,16}$", r"(a|(b\.)+)*?\d"],
            ["*", "\\", "(a", "[z-a]", "a{3,2}"],
        ),
        ({"format": "uri-reference"}, ["../a?b#c", "https://a.example:80/b", ""], ["a b", "\\a", "%"]),
        ({"pattern": '^[^"]*$'}, ["a\\\n"], ['a"']),
        ({"pattern": r"^[^\p{P}]*$"}, ["a\n"], ['"', "\\"]),
        ({"not": {"const": '"'}}, ["\\", '""'], ['"']),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0, 0.6]),
        ({"allOf": [{"minimum": -1.5}, {"maximum": -1, "exclusiveMaximum": True}]}, [-1.5, -1.01], [-1]),
        ({"exclusiveMinimum": 1, "multipleOf": 0.01}, [1.01, 2, 1000], [1, 1.0]),
        ({"format": "json-pointer"}, ["", "/a~1b/0"], ["a", "/~"]),
        ({"pattern": r"^[\w-.]+{\/}$"}, ["a-.{/}"], ["a"]),
    ],
    ids=str,
)
def test_formats_and_syntax_that_llguidance_lacks(judge, schema, good, bad):
    assert judge(schema, good + bad) == good


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample schemas")
def test_what_zod_and_pydantic_write_compiles(tokenizer):
    model, refused = chat_format(tokenizer.folder), []
    for source in ("zod", "pydantic"):
        for name, schema in json.loads((SAMPLES / f"{source}.json").read_text()).items():
            try:
                model.reply_format(None, [1], Constraint("json_schema", schema), None)
            except InvalidRequest as error:
                refused.append((name, str(error)[:80]))
    assert [name for name, _ in refused] == ["set"], refused  # no grammar can compare free strings
