"""Writes one run's prompts so that nothing an earlier run left in a prefix cache matches them."""

import numpy as np

from moeserve_loadtest.results.records import Message, Request
from moeserve_loadtest.settings import Dataset
from moeserve_loadtest.workloads.pictures import Painter
from moeserve_loadtest.workloads.scripts import Script, Turn
from moeserve_loadtest.workloads.words import Words

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class PromptWriter:
    """The user's own prompts get a short tag from lap `tag_from_lap` of their file onwards.

    One tag serves a whole lap, so prompts that share a prefix in the file still do.
    """

    def __init__(
        self, words: Words, seed: tuple[int, int], dataset: Dataset, block_len: int, tag_from_lap: float
    ) -> None:
        self._words, self._tag_from_lap = words, tag_from_lap
        self._rng = np.random.default_rng(seed)
        self._key = int(self._rng.integers(1 << 62))
        self._block_words = words.needed_for(block_len)
        length = words.needed_for(dataset.prefix_len) if dataset.prefix_len else 0
        self._prefixes = [words.draw(self._rng, length) for _ in range(dataset.num_prefixes)]
        self._painter = Painter(dataset.pictures, dataset.seed, self._rng) if dataset.pictures else None

    def requests(self, script: Script, lap: int) -> list[Request]:
        last, prefix = len(script.turns) - 1, self._prefixes[script.prefix]
        return [
            Request(
                self._messages(turn, lap, prefix, first=index == 0),
                turn.output_tokens,
                keep_text=index < last,
            )
            for index, turn in enumerate(script.turns)
        ]

    def _messages(self, turn: Turn, lap: int, prefix: list[str], first: bool) -> list[Message]:
        if not turn.messages:
            text, images = (
                self._random_text(turn, lap, prefix, first),
                self._painter and self._painter.parts(),
            )
            return [
                {"role": "user", "content": [{"type": "text", "text": text}, *images] if images else text}
            ]
        if not first or lap < self._tag_from_lap:
            return turn.messages
        opening, *rest = turn.messages
        tag, content = f"{(self._key + lap) % 1_000_000:06d} ", opening.get("content") or ""
        tagged = [{"type": "text", "text": tag}, *content] if isinstance(content, list) else f"{tag}{content}"
        return [opening | {"content": tagged}, *rest]

    def _random_text(self, turn: Turn, lap: int, prefix: list[str], first: bool) -> str:
        words = self._words
        count = words.needed_for(turn.input_tokens - (words.overhead if first else 0))
        shared = words.at(self._block_hashes(turn.blocks, lap)[:count]) if turn.blocks else []
        own = words.draw(self._rng, count - len(shared))
        return " ".join((prefix if first else []) + shared + own)

    def _block_hashes(self, blocks: list[int], lap: int) -> np.ndarray:
        """A number for each word of each block, the same wherever the block appears."""
        starts = np.array(blocks, dtype=np.uint64) * GOLDEN_RATIO + np.uint64(self._key + (lap << 32))
        hashes = (starts[:, None] + np.arange(self._block_words, dtype=np.uint64)).ravel()
        for _ in range(2):
            hashes = (hashes ^ (hashes >> np.uint64(31))) * GOLDEN_RATIO
        return hashes >> np.uint64(32)
