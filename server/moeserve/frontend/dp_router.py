"""Chooses the data-parallel rank for each sequence."""

from collections import OrderedDict
from collections.abc import Sequence

from moeserve.ipc.images import Image
from moeserve.ipc.protocol import RankLoad

# What a sequence costs beyond its prompt, so that a burst of short prompts spreads out too.
SEQUENCE_TOKENS = 256
# Computing a token again costs several times what holding one does.
PREFIX_WEIGHT = 4
# So does waiting for one of an earlier prompt. This also gives many ranks a prompt at the same time.
QUEUE_WEIGHT = 4
BLOCK_TOKENS = 128


class RankAccount:
    """What this API process believes about one rank."""

    def __init__(self, cache_tokens: int) -> None:
        self.charged = 0  # for our own open sequences, from the moment of dispatch
        self.other = 0  # the rest of its last report: generated tokens, and other API processes' work
        self.queued = 0  # prompt tokens that it has yet to compute
        self._blocks: OrderedDict[int, None] = OrderedDict()  # of prompts sent there, oldest first
        self._max_blocks = cache_tokens // BLOCK_TOKENS

    def cached_tokens(self, blocks: list[int]) -> int:
        held = next((index for index, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        return BLOCK_TOKENS * held

    def cost(self, blocks: list[int]) -> int:
        cached = self.cached_tokens(blocks)
        ahead = max(self.queued - cached, 0)  # what is queued may be this prompt's own prefix
        return self.charged + self.other + QUEUE_WEIGHT * ahead - PREFIX_WEIGHT * cached

    def remember(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # as in the cache, a prefix outlives what follows it
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)

    def forget(self) -> None:
        self._blocks.clear()


class DpRouter:
    def __init__(self, cache_tokens: list[int], first_choice: int = 0) -> None:
        self._accounts = [RankAccount(tokens) for tokens in cache_tokens]
        self._turn = first_choice  # ties go round, so that light traffic uses every rank's cache

    def assign(self, prompt: list[int], salt: str | None, images: Sequence[Image] = ()) -> int:
        """Pick a rank, and charge the prompt to it."""
        count, rank = len(self._accounts), 0
        if count > 1:
            blocks = _block_hashes(prompt, salt, images)
            candidates = ((self._turn + offset) % count for offset in range(count))
            rank = min(candidates, key=lambda candidate: self._accounts[candidate].cost(blocks))
            account = self._accounts[rank]
            account.queued += len(prompt) - account.cached_tokens(blocks)
            account.remember(blocks)
            self._turn = rank + 1
        self._accounts[rank].charged += len(prompt) + SEQUENCE_TOKENS
        return rank

    def release(self, rank: int, prompt_len: int) -> None:
        self._accounts[rank].charged -= prompt_len + SEQUENCE_TOKENS

    def observe(self, rank: int, load: RankLoad) -> None:
        account = self._accounts[rank]
        account.queued = load.prompt_tokens
        account.other = max(
            0, load.tokens + SEQUENCE_TOKENS * (load.running + load.waiting) - account.charged
        )

    def forget_prefixes(self) -> None:
        for account in self._accounts:
            account.forget()


def _block_hashes(prompt: list[int], salt: str | None, images: Sequence[Image]) -> list[int]:
    """Only a hint: a collision costs a cache miss, never a wrong answer."""
    if images:  # their tokens are all alike
        prompt = prompt[:]
        for image in images:
            prompt[image.start] = hash(image.key)
    hashes, parent = [], hash(salt)
    for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
        parent = hash((parent, *prompt[end - BLOCK_TOKENS : end]))
        hashes.append(parent)
    return hashes
