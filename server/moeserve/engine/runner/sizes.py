"""The sizes of step that get a CUDA graph. They may lie far apart, since padding reaches no expert."""

from typing import NamedTuple

from moeserve.scheduler.plan import Capacity

DECODES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320)  # then in steps of 128
# Steps with chunks: their decodes, and all their tokens. A larger step takes longer to run than to launch.
MIXED_DECODES = (0, 8, 32, 128, 256)
MIXED_TOKENS = (128, 256, 512, 1024, 1280, 1536, 2048)


class GraphKey(NamedTuple):
    decodes: int
    width: int
    chunk_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.decodes * self.width + self.chunk_tokens


def decode_sizes(capacity: Capacity, draft_budget: int) -> list[GraphKey]:
    """Largest first."""
    sizes: set[GraphKey] = set()
    for width in range(1, capacity.max_drafts + 2):
        tokens = capacity.max_step_tokens if width == 1 else min(capacity.max_step_tokens, draft_budget)
        most = min(capacity.num_slots, tokens // width)
        # The loop verifies a longer draft whenever it can afford to, so smaller batches are rare.
        fewest = 0 if width > capacity.max_drafts else min(most, draft_budget // (width + 1)) // 2
        sizes |= {GraphKey(n, width) for n in (*DECODES, *range(384, most, 128), most) if fewest < n <= most}
    return _largest_first(sizes)


def mixed_sizes(capacity: Capacity, draft_budget: int) -> list[GraphKey]:
    sizes = set()
    for decodes in {min(count, capacity.num_slots) for count in MIXED_DECODES}:
        width = max(min(draft_budget // decodes, capacity.max_drafts + 1), 1) if decodes else 1
        for tokens in MIXED_TOKENS:
            # The padding is a prompt too, so it must fit the context.
            if 0 < tokens - decodes * width <= capacity.max_model_len and tokens <= capacity.max_step_tokens:
                sizes.add(GraphKey(decodes, width, tokens - decodes * width))
    return _largest_first(sizes)


def _largest_first(sizes: set[GraphKey]) -> list[GraphKey]:
    return sorted(sizes, key=lambda size: (size.tokens, size), reverse=True)
