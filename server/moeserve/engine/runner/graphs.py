"""CUDA graphs, for the steps that would otherwise take longer to launch than to run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moeserve.engine.runner.batch import ForwardOutput, GraphKey
from moeserve.engine.runner.sampling import Sampled
from moeserve.scheduler.plan import Capacity

T = TypeVar("T")

# Captured sizes can be far apart, since padding tokens are routed to no expert and cost little.
DECODES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320)  # then in steps of 128
# Steps with chunks: their decodes, and all their tokens.
MIXED_DECODES = (32, 128, 256)
MIXED_TOKENS = (128, 256, 512, 1024, 1280, 1536, 2048)
# With no decodes to wait behind, a prompt's padding is all that delays its first token.
PROMPT_TOKENS = (*range(128, 1024, 128), 1024, 1280, 1536, 2048)
# A 1,920 x 1,080 screenshot and its question just exceed those.
SCREENSHOT_TOKENS = 2304
# Captured only while a step is still launch-bound, and only with the largest count of decodes.
LARGE_MIXED_TOKENS = (2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
# Fewer sizes for most kinds of step with drafts, since each graph lengthens start-up.
DRAFT_TOKENS = (512, 1280, 2048)


def decode_keys(capacity: Capacity) -> list[GraphKey]:
    """Largest first."""
    keys: set[GraphKey] = set()
    for num_drafts in capacity.draft_lengths:
        most = capacity.most_decodes(num_drafts)
        counts = *DECODES, *range(384, most, 128), most
        keys |= {GraphKey(count, 1 + num_drafts) for count in counts if 0 < count <= most}
    return _largest_first(keys)


def mixed_keys(capacity: Capacity, launch_bound_tokens: int) -> list[GraphKey]:
    """Largest first. Beyond `launch_bound_tokens`, the GPU outlasts a step's launches."""
    longest = capacity.max_drafts + 1
    # By decodes and query length.
    sizes: dict[tuple[int, int], tuple[int, ...]] = {(0, longest): PROMPT_TOKENS}
    if capacity.encoder:
        sizes[0, longest] += (SCREENSHOT_TOKENS,)
    for num_drafts in capacity.draft_lengths:
        most = capacity.most_decodes(num_drafts)
        for decodes in {min(count, most) for count in MIXED_DECODES} - {0}:
            usual = not num_drafts or (num_drafts == capacity.max_drafts and decodes <= MIXED_DECODES[0])
            sizes[decodes, 1 + num_drafts] = MIXED_TOKENS if usual else DRAFT_TOKENS
    large = tuple(tokens for tokens in LARGE_MIXED_TOKENS if tokens <= launch_bound_tokens)
    for kind in {max(kind for kind in sizes if kind[1] == query_len) for query_len in (1, longest)}:
        sizes[kind] += large
    keys = {
        GraphKey(decodes, query_len, tokens - decodes * query_len)
        for (decodes, query_len), counts in sizes.items()
        for tokens in counts
        if tokens <= capacity.max_step_tokens
    }
    # A full step may have fewer decodes than its graph, and then more prompt tokens.
    full = capacity.max_step_tokens
    keys |= {GraphKey(*kind, full) for kind, counts in sizes.items() if max(counts) >= full}
    # The padding is a prompt too, so it must fit the context.
    return _largest_first({key for key in keys if 0 < key.chunk_tokens <= capacity.max_model_len})


def _largest_first(keys: set[GraphKey]) -> list[GraphKey]:
    return sorted(keys, key=lambda key: (key.tokens, key), reverse=True)


class Graph(Generic[T]):
    """Calling it repeats the work, and returns the same tensors with new contents."""

    def __init__(self, work: Callable[[], T], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # NCCL's watchdog thread asks about its events meanwhile, which the default mode forbids.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            with torch.inference_mode():
                self.output = work()
        except BaseException:
            with suppress(RuntimeError):  # an unfinished capture's complaint would hide the cause
                self._graph.capture_end()
            raise
        self._graph.capture_end()

    def __call__(self) -> T:
        self._graph.replay()
        return self.output


@dataclass(frozen=True)
class StepGraphs:
    """Forward and sampling are separate graphs, so that grammar masks can be made while the model runs."""

    forward: Graph[ForwardOutput]
    sample: Graph[Sampled]
    sample_adjusted: Graph[Sampled]  # with penalties and logit biases
    draft: Graph[Tensor] | None


@contextmanager
def capturing() -> Iterator[Any]:
    """Yields a pool. It stands in for `torch.cuda.graph`, which collects garbage anew for every graph."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph in the middle of a capture would spoil it
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch.cuda.graph_pool_handle()
    finally:
        if collecting:
            gc.enable()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
