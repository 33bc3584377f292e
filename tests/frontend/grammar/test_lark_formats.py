"""A custom tool's Lark format, as a pattern, must take the texts that llguidance's own Lark takes."""

import json
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from moeserve.api.http.openai.custom_tools import InputFormat, custom_tool
from moeserve.frontend.chat.conversation import Chat, Message, ToolCall, join_deltas
from moeserve.frontend.chat.grammar.lark import Lark, SpecialTokens
from moeserve.frontend.chat.parsers.dialects import HERMES, write_calls
from moeserve.frontend.chat.schema.errors import Budget
from moeserve.frontend.chat.schema.lark_pattern import lark_pattern
from moeserve.frontend.chat.schema.rewriting import rewrite
from moeserve.frontend.errors import InvalidRequest
from moeserve.ipc.protocol import SamplingParams
from tests.support.chat_model import EOS, babble, chat_format

TEXTS = ["".join(letters) for size in range(5) for letters in product('aB1 "\n/', repeat=size)]
BYTES = LLTokenizer("byte")


def taken(grammar, texts):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def takes(text):
        copy, tokens = matcher.deep_copy(), list(text.encode())
        return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()

    return [takes(text) for text in texts]


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" | "B" "1" |',
        '// A note\nstart: item+ -> many # another\n  | "/"\n\n?item: ["a"] ("1" | "\\"")\n',
        'start: "b"i~2 "0".."9"? "\\n"{,1} | " "~1..2',
        "start: LINE LF ANY?\nLINE: /[^\\n]+/\nANY: /.\\//s\n%import common.LF",
        'start: TEXT | N " " WORD\n%import common.ESCAPED_STRING -> TEXT\n%import common (WORD)\nN: /\\d+/',
        'start: "a" PAIR "B"\nPAIR: "1" | "/" "/"\n%ignore " "',
    ],
)
def test_the_pattern_takes_what_the_grammar_does(grammar):
    lark = Lark(SpecialTokens({}))
    schema = rewrite({"type": "string", "pattern": lark_pattern(grammar, Budget())}, False, lark.budget)
    texts = [text for text in TEXTS if "%ignore" not in grammar or not text.endswith(" ")]
    expected = taken(grammar, texts)
    assert any(expected) and taken(lark.finish(lark.json(schema)), map(json.dumps, texts)) == expected


def form_for(model, name, grammar):
    tool = custom_tool(name, None, InputFormat(type="grammar", syntax="lark", definition=grammar))
    return model.reply_format(Chat([Message("user", "Go")], [tool], "required", False), [], None, None)


@pytest.mark.parametrize("dialect", ["hermes", "qwen3_coder", "deepseek_v4", "glm47"])
def test_every_call_follows_the_grammar(tokenizer, compiler, dialect):
    model = chat_format(tokenizer.folder, tool_call_parser=dialect, reasoning_parser="none")
    form = form_for(model, "vote", 'start: "yes" | "\\"no\\"\\n"')
    sampling = SamplingParams(300, stop_token_ids=(tokenizer.token_id(EOS),), grammar=form.grammar)
    inputs = set()
    for seed in range(12):
        parser, text = form.new_parser(), tokenizer.decode(babble(compiler, sampling, tokenizer, seed))
        [call] = join_deltas(parser.feed(text) + parser.finish()).tool_calls
        inputs.add(json.loads(call.arguments)["input"])
    assert inputs == {"yes", '"no"\n'}


def test_a_patch_is_left_for_codex_to_check(tokenizer):
    grammar = form_for(chat_format(tokenizer.folder), "apply_patch", 'start: "yes"').grammar
    vocabulary = LLTokenizer((tokenizer.folder / "tokenizer.json").read_text())
    call = tokenizer.encode(write_calls(HERMES, [ToolCall("", "apply_patch", '{"input": "no"}')]), False)
    assert LLMatcher(vocabulary, grammar).consume_tokens(call)


def test_what_no_pattern_can_hold_is_refused_with_its_cause(tokenizer):
    model = chat_format(tokenizer.folder)
    doubling = "".join(f"r{level}: r{level + 1} r{level + 1}\n" for level in range(40))
    for grammar, cause in [
        ('start: "(" start ")" | "a"', "`start` in its Lark grammar is recursive"),
        ("start: other", "`other` in its Lark grammar is not defined"),
        ("", "`start` in its Lark grammar is not defined"),
        ('start: ("a"', "unexpected end of line"),
        ("start: " + '"\\' * 10**5, 'unexpected `"'),
        ('start: "a" ..', "unexpected `..`"),
        ('start: "\\q"', "bad escape"),
        ('start: "a"\n%import python.NAME', "a line that starts `%import python . NAME`"),
        ("start: %json {}", "unexpected `%json`"),
        ("start: " + "(" * 999 + ")" * 999, "nests too deeply"),
        (f'start: r0\n{doubling}r40: "a"', "too complex"),
    ]:
        with pytest.raises(InvalidRequest, match=f"f: .*{cause}"):
            form_for(model, "f", grammar)
