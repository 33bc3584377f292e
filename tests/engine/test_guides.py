import random
import time

import pytest

from moeserve.engine.structured_output.matcher import Guides
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import SamplingParams, Thinking
from tests.support.chat_model import EOS, allowed_tokens, started_guide, write_chat_model

VOCAB_SIZE = 512  # wider than the tokenizer
GRAMMAR = "start: /[ab]{2,4}/"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_chat_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def guides(tokenizer):
    guides = Guides(tokenizer.folder / "tokenizer.json", VOCAB_SIZE)
    yield guides
    guides.close()


@pytest.fixture
def start(guides, tokenizer):
    def start(grammar=GRAMMAR, already_open=None, budget=None):
        markers = tokenizer.encode("<think></think>", False)
        thinking = None if already_open is None else Thinking(*markers, already_open, budget)
        stop = (tokenizer.token_id(EOS),)
        return started_guide(
            guides, SamplingParams(99, stop_token_ids=stop, grammar=grammar, thinking=thinking)
        )

    return start


@pytest.fixture
def after(guides, tokenizer):
    """Advance by some pieces of text, and return the texts that may come next; None if any may."""

    def after(guide, *pieces):
        guide.advance([token for piece in pieces for token in tokenizer.encode(piece, False)])
        masks = guides.masks([(guide, 0, [])])
        assert masks is None or len(masks.bits) == VOCAB_SIZE // 8
        return masks and {tokenizer.decode([int(token)]) for token in allowed_tokens(masks)[0]}

    return after


def test_a_sequence_with_no_grammar_or_budget_needs_no_guide(guides):
    assert guides.start(SamplingParams(1, thinking=Thinking(1, 2, True))) is None


def test_stop_tokens_are_allowed_only_where_the_grammar_may_end(start, after):
    guide = start()
    assert after(guide, "a") == {"a", "b", "ab"}
    assert after(guide, "b") == {"a", "b", "ab", EOS}
    assert after(guide, "a", "a") == {EOS}


def test_the_grammar_waits_for_the_thought_and_a_blank_line(start, after):
    guide = start(already_open=False)
    assert after(guide) == {"a", "b", "ab", "<think>"}
    thinking = after(guide, "<think>", "hm")
    assert {"z", "</think>"} <= thinking and not {EOS, "<tool_call>", ""} & thinking
    assert after(guide, "</think>") == {"a", "b", "ab", "\n\n"}
    assert after(guide, "\n\n") == {"a", "b", "ab"}


def test_the_budget_forces_the_end_of_the_thought_and_nothing_after_it(start, after):
    guide = start(None, already_open=True, budget=2)
    assert "z" in after(guide, "x")
    assert after(guide, "y") == {"</think>"}
    assert after(guide, "</think>") is None
    assert after(start(None, already_open=False, budget=0), "<think>") == {"</think>"}
    assert after(start(None, already_open=False, budget=0), "x", "<think>") is None


def test_draft_masks_equal_those_of_plain_steps_and_leave_no_trace(guides, start, tokenizer):
    pieces = [
        tokenizer.encode(text, False)[0] for text in ("a", "b", "z", "<think>", "</think>", "\n\n", EOS)
    ]
    for seed in range(200):
        rng = random.Random(seed)
        plain, drafting, other = (start(already_open=False, budget=2) for _ in range(3))
        tokens, expected = [], []
        while pieces[-1] not in tokens:
            expected.append(set(allowed_tokens(guides.masks([(plain, 0, [])]))[0]))
            tokens.append(rng.choice([token for token in pieces if token in expected[-1]]))
            plain.advance(tokens[-1:])

        for position, token in enumerate(tokens):
            right = tokens[position : min(position + rng.randrange(4), len(tokens) - 1)]
            rows = allowed_tokens(guides.masks([(other, 0, []), (drafting, 7, [*right, rng.choice(pieces)])]))
            assert set(rows[0]) == expected[0]
            assert [set(rows[7 + i]) for i in range(len(right) + 1)] == expected[position:][: len(right) + 1]
            drafting.advance([token])
        assert drafting.error is None


def test_a_failure_is_that_of_one_guide(guides, start, after, tmp_path):
    broken, sound = start(), start()
    assert after(broken, "z") is None
    assert "could not be followed" in broken.error
    assert guides.masks([(broken, 0, []), (sound, 1, [])]).rows == [1]

    guide = Guides(tmp_path / "missing.json", VOCAB_SIZE).start(SamplingParams(1, grammar=GRAMMAR))
    while not guide.ready:
        time.sleep(0.001)
    assert "missing.json" in guide.error


def test_a_grammar_that_fails_part_way_cannot_end_as_if_it_had_matched(guides, start, tokenizer):
    choices = " | ".join(f'"c" "{number}" "!"' for number in range(3000))  # more than one step may explore
    guide = start(f'start: "a" /[ab]/ many\nmany: {choices}')
    a = tokenizer.token_id("a")
    rows = allowed_tokens(guides.masks([(guide, 0, [a, a, a, a])]))
    assert "could not be followed" in guide.error
    assert len(rows) == 5 and not any(tokenizer.token_id(EOS) in row for row in rows.values())
