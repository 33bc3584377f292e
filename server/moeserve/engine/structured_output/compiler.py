"""Makes each sequence's matcher.

Compiled grammars are not cached. llguidance's copies of a matcher share its lexer, which grows with use and
stays failed once it has failed, so a cache would let one request spoil the next.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer

from moeserve.engine.structured_output.matcher import GrammarMatcher, Vocabulary
from moeserve.ipc.protocol import SamplingParams


class GrammarCompiler:
    """Thread-safe. The tokenizer loads in the background, so that start-up does not wait for it."""

    def __init__(self, tokenizer_file: Path, vocab_size: int) -> None:
        loader = ThreadPoolExecutor(1, "grammar-vocabulary")
        self._vocabulary = loader.submit(_load_vocabulary, tokenizer_file, vocab_size)
        loader.shutdown(wait=False)

    def compile(self, sampling: SamplingParams, small: bool = False) -> GrammarMatcher:
        return GrammarMatcher(sampling, self._vocabulary.result(), small)


def _load_vocabulary(tokenizer_file: Path, vocab_size: int) -> Vocabulary:
    spec = json.loads(tokenizer_file.read_bytes())
    added = [token["id"] for token in spec.get("added_tokens", [])]
    end_id = max([len(spec["model"]["vocab"]) - 1, *added]) + 1
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": end_id, "content": "<|end of grammar|>", "special": True, **flags}
    spec["added_tokens"] = [*spec.get("added_tokens", []), end]
    tokenizer = LLTokenizer(json.dumps(spec), eos_token=end_id)

    model_words = (vocab_size + 31) // 32
    plain = np.arange(max(model_words, end_id // 32 + 1) * 32) < end_id
    plain[added] = False
    blank_line = tokenizer.tokenize_str("\n\n")
    return Vocabulary(
        tokenizer,
        end_id,
        model_words,
        plain_tokens=np.packbits(plain, bitorder="little").view(np.uint32),
        blank_line_id=blank_line[0] if len(blank_line) == 1 else None,
    )
