"""Which tokens a sequence may take next, under its grammar and its thinking budget."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from moeserve.ipc.grammar import PARSER_LIMITS, SMALL_PARSER_LIMITS
from moeserve.ipc.protocol import SamplingParams

Bitmask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i

_SHORTEST_LEXER_LIFE = 32  # tokens; each new lexer reads the whole reply again


class GrammarError(Exception):
    """The request's grammar cannot be compiled, or cannot be followed any further."""


class Outgrown(Exception):
    """A small matcher has reached its limits, and is of no more use. A large one may yet go on."""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: LLTokenizer
    end_id: int  # a token of our own ends every grammar, since each request has its own stop tokens
    model_words: int  # a bitmask's length for the output layer, which may be wider than the tokenizer
    plain_tokens: Bitmask  # all but the added tokens; long enough for both the tokenizer and the model
    blank_line_id: int | None


class _Phase(Enum):
    OPENING = auto()  # the first token may open a thought
    THINKING = auto()
    AFTER_THOUGHT = auto()  # models put a blank line here, which no grammar expects
    ANSWERING = auto()
    FREE = auto()


class GrammarMatcher:
    """One sequence's place in its thought and its grammar. Any call may be slow."""

    def __init__(self, sampling: SamplingParams, vocabulary: Vocabulary, small: bool) -> None:
        self._small = small
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._thought_tokens = 0
        self._matched: list[int] = []
        self._renewed_at = 0
        self._parser = self._new_parser()
        if sampling.thinking is None:
            self._phase = _Phase.ANSWERING
        else:
            self._phase = _Phase.THINKING if sampling.thinking.already_open else _Phase.OPENING

    def advance(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._accept(token_id)
            if len(token_ids) > 1:
                time.sleep(0)  # consume_token keeps the GIL, which the loop needs

    def bitmasks(self, drafts: Sequence[int] = ()) -> list[Bitmask | None]:
        """One for the next token, then one after each draft up to the first forbidden one.

        None allows any token. The matcher ends where it began.
        """
        masks = [self._bitmask()]
        phase, thought_tokens, matched = self._phase, self._thought_tokens, len(self._matched)
        try:
            for draft in drafts:
                if masks[-1] is not None and not _allows(masks[-1], draft):
                    break
                self._accept(draft)
                masks.append(self._bitmask())
        except GrammarError:
            # The draft may yet be rejected. If it is not, no stop token must hide the failure.
            masks += [self._vocabulary.plain_tokens] * (1 + len(drafts) - len(masks))
        if self._parser is not None and len(self._matched) > matched:
            self._parser.rollback(len(self._matched) - matched)
            del self._matched[matched:]
        self._phase, self._thought_tokens = phase, thought_tokens
        return [None if mask is None else mask[: self._vocabulary.model_words] for mask in masks]

    def _accept(self, token_id: int) -> None:
        thinking, phase, parser = self._sampling.thinking, self._phase, self._parser
        if thinking and phase is _Phase.OPENING and token_id == thinking.start_token_id:
            self._phase = _Phase.THINKING
        elif thinking and phase is _Phase.THINKING:
            self._thought_tokens += 1
            if token_id == thinking.end_token_id:
                self._phase = _Phase.AFTER_THOUGHT
        elif phase is _Phase.FREE or parser is None or self._ends_answer(token_id):
            self._phase = _Phase.FREE
        else:
            self._phase = _Phase.ANSWERING
            if phase is not _Phase.AFTER_THOUGHT or token_id != self._vocabulary.blank_line_id:
                self._sound_parser().consume_token(token_id)
                self._matched.append(token_id)

    def _ends_answer(self, token_id: int) -> bool:
        return token_id in self._sampling.stop_token_ids or self._sound_parser().is_stopped()

    def _bitmask(self) -> Bitmask | None:
        thinking, vocabulary = self._sampling.thinking, self._vocabulary
        mask = np.zeros_like(vocabulary.plain_tokens)
        if thinking and self._phase is _Phase.THINKING:
            # Only its end token may end a thought: the answer is still owed.
            if thinking.budget is None or self._thought_tokens < thinking.budget:
                mask[:] = vocabulary.plain_tokens
            _allow(mask, thinking.end_token_id)
            return mask
        if self._parser is None or self._phase is _Phase.FREE:
            return None
        allowed = self._grammar_bitmask()
        mask[: len(allowed)] = allowed[: len(mask)]  # llguidance may pad it by a word
        if _allows(mask, vocabulary.end_id):
            mask[vocabulary.end_id // 32] ^= 1 << (vocabulary.end_id % 32)
            for token_id in self._sampling.stop_token_ids:
                _allow(mask, token_id)
        if thinking and self._phase is _Phase.OPENING:
            _allow(mask, thinking.start_token_id)
        if self._phase is _Phase.AFTER_THOUGHT and vocabulary.blank_line_id is not None:
            _allow(mask, vocabulary.blank_line_id)
        return mask if mask.any() else None  # empty after the answer, if the request has no stop token

    def _grammar_bitmask(self) -> Bitmask:
        for _ in range(2):  # the second try has a new lexer
            parser = self._sound_parser()
            bits = parser.compute_bitmask()
            if not parser.is_error():
                return np.frombuffer(bits, np.uint32)
        raise self._failure(parser)

    def _sound_parser(self) -> LLMatcher:
        """The parser, rebuilt if its lexer ran out of states. A new one needs only the reply's own."""
        if self._parser is not None and self._parser.is_error():
            if self._small and len(self._matched) < self._renewed_at + _SHORTEST_LEXER_LIFE:
                raise Outgrown
            self._parser, self._renewed_at = self._new_parser(), len(self._matched)
        assert self._parser is not None
        return self._parser

    def _new_parser(self) -> LLMatcher | None:
        if (grammar := self._sampling.grammar) is None:
            return None
        limits = LLParserLimits(**SMALL_PARSER_LIMITS if self._small else PARSER_LIMITS)
        parser = LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        for token_id in self._matched:
            parser.consume_token(token_id)
            time.sleep(0)
        if parser.is_error():
            raise self._failure(parser)
        return parser

    def _failure(self, parser: LLMatcher) -> Exception:
        if self._small:
            return Outgrown()
        cause = " ".join(parser.get_error().replace("<non-verbose/>", "").split())
        return GrammarError(f"The grammar cannot be enforced: {cause[:400]}")


def _allow(mask: Bitmask, token_id: int) -> None:
    mask[token_id // 32] |= 1 << (token_id % 32)


def _allows(mask: Bitmask, token_id: int) -> bool:
    return bool(int(mask[token_id // 32]) >> (token_id % 32) & 1)
