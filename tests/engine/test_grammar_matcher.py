import random

import pytest

from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.engine.structured_output.matcher import GrammarError
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.grammar import PARSER_LIMITS
from moeserve.ipc.protocol import SamplingParams, Thinking
from tests.support.chat_model import EOS, allowed_tokens, write_chat_model

VOCAB_SIZE = 512  # wider than the tokenizer
GRAMMAR = "start: /[ab]{2,4}/"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_chat_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer.folder / "tokenizer.json", VOCAB_SIZE)


@pytest.fixture
def start(compiler, tokenizer):
    def start(grammar=GRAMMAR, already_open=None, budget=None):
        markers = tokenizer.encode("<think></think>", False)
        thinking = None if already_open is None else Thinking(*markers, already_open, budget)
        stop = (tokenizer.token_id(EOS),)
        return compiler.compile(SamplingParams(99, stop_token_ids=stop, grammar=grammar, thinking=thinking))

    return start


@pytest.fixture
def after(tokenizer):
    """Advance by some pieces of text, and return the texts that may come next; None if any may."""

    def after(matcher, *pieces):
        matcher.advance([token for piece in pieces for token in tokenizer.encode(piece, False)])
        [mask] = matcher.bitmasks()
        if mask is None:
            return None
        assert mask.nbytes == VOCAB_SIZE // 8
        return {tokenizer.decode([int(token)]) for token in allowed_tokens(mask)}

    return after


def test_stop_tokens_are_allowed_only_where_the_grammar_may_end(start, after):
    matcher = start()
    assert after(matcher, "a") == {"a", "b", "ab"}
    assert after(matcher, "b") == {"a", "b", "ab", EOS}
    assert after(matcher, "a", "a") == {EOS}


def test_the_grammar_waits_for_the_thought_and_a_blank_line(start, after):
    matcher = start(already_open=False)
    assert after(matcher) == {"a", "b", "ab", "<think>"}
    thinking = after(matcher, "<think>", "hm")
    assert {"z", "</think>"} <= thinking and not {EOS, "<tool_call>", ""} & thinking
    assert after(matcher, "</think>") == {"a", "b", "ab", "\n\n"}
    assert after(matcher, "\n\n") == {"a", "b", "ab"}


def test_the_budget_forces_the_end_of_the_thought_and_nothing_after_it(start, after):
    matcher = start(None, already_open=True, budget=2)
    assert "z" in after(matcher, "x")
    assert after(matcher, "y") == {"</think>"}
    assert after(matcher, "</think>") is None
    assert after(start(None, already_open=False, budget=0), "<think>") == {"</think>"}
    assert after(start(None, already_open=False, budget=0), "x", "<think>") is None


def test_draft_masks_equal_those_of_plain_steps_and_leave_no_trace(start, tokenizer):
    pieces = [
        tokenizer.encode(text, False)[0] for text in ("a", "b", "z", "<think>", "</think>", "\n\n", EOS)
    ]
    for seed in range(100):
        rng = random.Random(seed)
        plain, drafting = (start(already_open=False, budget=2) for _ in range(2))
        tokens, expected = [], []
        while pieces[-1] not in tokens:
            expected.append(set(allowed_tokens(plain.bitmasks()[0])))
            tokens.append(rng.choice([token for token in pieces if token in expected[-1]]))
            plain.advance(tokens[-1:])

        for position, token in enumerate(tokens):
            right = tokens[position : min(position + rng.randrange(4), len(tokens) - 1)]
            masks = drafting.bitmasks([*right, rng.choice(pieces)])[: len(right) + 1]
            assert [set(allowed_tokens(mask)) for mask in masks] == expected[position:][: len(right) + 1]
            drafting.advance([token])


def test_a_worn_out_lexer_is_replaced_and_the_masks_stay_the_same(start, monkeypatch):
    grammar, rng = "start: /.*[aeiou].{20}/", random.Random(0)
    roomy, tokens, expected = start(grammar), [], []
    for _ in range(150):
        expected.append(allowed_tokens(roomy.bitmasks()[0]).tolist())
        tokens.append(rng.choice([token for token in expected[-1] if 64 <= token < 90]))
        roomy.advance(tokens[-1:])

    monkeypatch.setitem(PARSER_LIMITS, "max_lexer_states", 600)
    cramped = start(grammar)
    first_parser = cramped._parser
    for token, allowed in zip(tokens, expected, strict=True):
        assert allowed_tokens(cramped.bitmasks()[0]).tolist() == allowed
        cramped.advance([token])
    assert first_parser.is_error()


def test_a_grammar_that_fails_part_way_cannot_end_as_if_it_had_matched(start, after, tokenizer, monkeypatch):
    monkeypatch.setitem(PARSER_LIMITS, "max_items_in_row", 100)
    choices = " | ".join(f'"c" "{number}" "!"' for number in range(300))
    matcher = start(f'start: "x" /[xy]/ /[xy]/ many\nmany: {choices}')
    masks = matcher.bitmasks([tokenizer.token_id("x")] * 4)
    assert len(masks) == 5 and not any(tokenizer.token_id(EOS) in allowed_tokens(mask) for mask in masks)
    assert after(matcher) == {"x"}, "a failure after a draft is not yet the sequence's"
    with pytest.raises(GrammarError, match="max is 100"):
        after(matcher, "x", "x", "x")
