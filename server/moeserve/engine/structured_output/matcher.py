"""Which tokens a sequence may take next, under its grammar and its thinking budget."""

import functools
import json
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from moeserve.ipc.protocol import SamplingParams
from moeserve.scheduler.plan import TokenMasks

Mask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i


def _allow(mask: Mask, token_id: int) -> None:
    mask[token_id // 32] |= 1 << (token_id % 32)


def _allows(mask: Mask, token_id: int) -> bool:
    return bool(int(mask[token_id // 32]) >> (token_id % 32) & 1)


class _Vocabulary:
    def __init__(self, tokenizer_file: Path) -> None:
        spec = json.loads(tokenizer_file.read_bytes())
        added = [token["id"] for token in spec.get("added_tokens", [])]
        # Each request has its own stop tokens, so the matcher ends on a token of our own.
        self.end_id = max([len(spec["model"]["vocab"]) - 1, *added]) + 1
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        end = {"id": self.end_id, "content": "<|end of grammar|>", "special": True, **flags}
        spec["added_tokens"] = [*spec.get("added_tokens", []), end]
        self.tokenizer = LLTokenizer(json.dumps(spec), eos_token=self.end_id)
        self.words = self.end_id // 32 + 1

        plain = np.arange(self.words * 32) < self.end_id
        plain[added] = False
        self.plain_tokens: Mask = np.packbits(plain, bitorder="little").view(np.uint32)

        blank_line = self.tokenizer.tokenize_str("\n\n")
        self.blank_line_id = blank_line[0] if len(blank_line) == 1 else None


class _Phase(Enum):
    OPENING = auto()  # the first token may open a thought
    THINKING = auto()
    AFTER_THOUGHT = auto()  # models put a blank line here, which no grammar expects
    ANSWERING = auto()
    FREE = auto()


class Guide:
    """One sequence's place in its thought and its grammar."""

    def __init__(
        self, sampling: SamplingParams, compiled: Future[tuple[_Vocabulary, LLMatcher | None]]
    ) -> None:
        self._sampling = sampling
        self._compiled = compiled
        self._thought_tokens = 0
        self._matched_tokens = 0
        if sampling.thinking is None:
            self._phase = _Phase.ANSWERING
        else:
            self._phase = _Phase.THINKING if sampling.thinking.already_open else _Phase.OPENING

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    @property
    def error(self) -> str | None:
        """Why the sequence cannot go on. Ask only once the guide is ready."""
        if failure := self._compiled.exception():
            return f"The grammar could not be compiled: {failure}"
        if self._matcher is not None and self._matcher.is_error():
            return f"The grammar could not be followed: {self._matcher.get_error()}"
        return None

    def cancel(self) -> None:
        self._compiled.cancel()

    def advance(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._take(token_id)

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary:
        return self._compiled.result()[0]

    @functools.cached_property
    def _matcher(self) -> LLMatcher | None:
        return self._compiled.result()[1]

    def _take(self, token_id: int) -> None:
        thinking, phase = self._sampling.thinking, self._phase
        if thinking and phase is _Phase.OPENING and token_id == thinking.start_token_id:
            self._phase = _Phase.THINKING
        elif thinking and phase is _Phase.THINKING:
            self._thought_tokens += 1
            if token_id == thinking.end_token_id:
                self._phase = _Phase.AFTER_THOUGHT
        elif phase is _Phase.FREE or self._matcher is None or self._ends_answer(self._matcher, token_id):
            self._phase = _Phase.FREE
        else:
            self._phase = _Phase.ANSWERING
            if phase is not _Phase.AFTER_THOUGHT or token_id != self._vocabulary.blank_line_id:
                self._matcher.consume_token(token_id)
                self._matched_tokens += 1

    def _ends_answer(self, matcher: LLMatcher, token_id: int) -> bool:
        return token_id in self._sampling.stop_token_ids or (matcher.is_stopped() and not matcher.is_error())

    def _active_matcher(self) -> LLMatcher | None:
        """The matcher, if it has a say in the next token."""
        return None if self._phase in (_Phase.THINKING, _Phase.FREE) else self._matcher

    def _complete(self, mask: Mask) -> bool:
        """Add to the active matcher's mask, or to zeros. False means that any token will do."""
        thinking, vocabulary = self._sampling.thinking, self._vocabulary
        if thinking and self._phase is _Phase.THINKING:
            # Only its end token may end a thought: the answer is still owed.
            if thinking.budget is None or self._thought_tokens < thinking.budget:
                mask[: vocabulary.words] = vocabulary.plain_tokens
            _allow(mask, thinking.end_token_id)
            return True
        if (matcher := self._active_matcher()) is None:
            return False
        if matcher.is_error():  # no stop token, so that the sequence lives to report the error
            mask[: vocabulary.words] = vocabulary.plain_tokens
            return True
        if _allows(mask, vocabulary.end_id):
            mask[vocabulary.end_id // 32] ^= 1 << (vocabulary.end_id % 32)
            for token_id in self._sampling.stop_token_ids:
                _allow(mask, token_id)
        if thinking and self._phase is _Phase.OPENING:
            _allow(mask, thinking.start_token_id)
        if self._phase is _Phase.AFTER_THOUGHT and vocabulary.blank_line_id is not None:
            _allow(mask, vocabulary.blank_line_id)
        return bool(mask.any())  # empty after the answer, if the request has no stop token

    def _save(self) -> tuple[_Phase, int, int]:
        return self._phase, self._thought_tokens, self._matched_tokens

    def _restore(self, phase: _Phase, thought_tokens: int, matched_tokens: int) -> None:
        if self._matcher is not None and self._matched_tokens > matched_tokens:
            self._matcher.rollback(self._matched_tokens - matched_tokens)
        self._phase, self._thought_tokens, self._matched_tokens = phase, thought_tokens, matched_tokens


class Guides:
    """Compiles grammars in background threads, and builds each step's masks."""

    def __init__(self, tokenizer_file: Path, vocab_size: int) -> None:
        self._words = (vocab_size + 31) // 32
        self._compilers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammar")
        self._vocabulary = self._compilers.submit(_Vocabulary, tokenizer_file)
        self._maskers = LLExecutor(min(8, os.cpu_count() or 1))
        self._compile_cached = functools.lru_cache(maxsize=32)(self._compile)

    def start(self, sampling: SamplingParams) -> Guide | None:
        has_budget = sampling.thinking is not None and sampling.thinking.budget is not None
        if sampling.grammar is None and not has_budget:
            return None
        return Guide(sampling, self._compilers.submit(self._prepare, sampling.grammar))

    def masks(self, sequences: Sequence[tuple[Guide, int, Sequence[int]]]) -> TokenMasks | None:
        """Masks for each (guide, first row, drafts): a row for the next token and one after each draft.

        The guides end where they began. Rows after a forbidden draft are left out, as nothing reads them.
        """
        saved = [(guide, guide._save()) for guide, _, _ in sequences if guide.error is None]
        pending = [sequence for sequence in sequences if sequence[0].error is None]
        found: dict[int, Mask] = {}
        while pending:
            following = []
            for (guide, row, drafts), mask in zip(pending, self._next_masks(pending), strict=True):
                if mask is not None:
                    found[row] = mask[: self._words]
                if drafts and (mask is None or _allows(mask, drafts[0])):
                    guide.advance(drafts[:1])
                    following.append((guide, row + 1, drafts[1:]))
            pending = following
        for guide, state in saved:
            guide._restore(*state)
        rows = sorted(found)
        return TokenMasks(rows, b"".join(found[row].data for row in rows)) if rows else None

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

    def _next_masks(self, sequences: Sequence[tuple[Guide, int, Sequence[int]]]) -> list[Mask | None]:
        guides = [guide for guide, _, _ in sequences]
        masks = np.zeros((len(guides), self._vocabulary.result().words), np.uint32)
        matchers = [(matcher, i) for i, guide in enumerate(guides) if (matcher := guide._active_matcher())]
        if matchers:
            fill_next_token_bitmask_par(self._maskers, matchers, masks.view(np.int32))
        # The output layer may be wider than the tokenizer.
        masks = np.pad(masks, ((0, 0), (0, max(0, self._words - masks.shape[1]))))
        return [mask if guide._complete(mask) else None for guide, mask in zip(guides, masks, strict=True)]

    def _prepare(self, grammar: str | None) -> tuple[_Vocabulary, LLMatcher | None]:
        return self._vocabulary.result(), None if grammar is None else self._compile_cached(
            grammar
        ).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        # Verbose errors quote the reply, which must stay out of the logs.
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary.result().tokenizer, grammar, log_level=0, limits=limits)
