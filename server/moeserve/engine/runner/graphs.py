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

# Sizes may lie far apart, since padding reaches no expert.
DECODES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320)  # then in steps of 128
# Steps with chunks: their decodes, and all their tokens.
MIXED_DECODES = (0, 32, 128, 256)
MIXED_TOKENS = (128, 256, 512, 1024, 1280, 1536, 2048)
# Only where launches outlast the GPU even so. Beside these, the most decodes are little padding.
LARGE_MIXED_TOKENS = (2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
# For the draft lengths between none and all, which few steps have.
SHORT_DRAFT_TOKENS = (512, 1280, 2048)


def decode_keys(capacity: Capacity) -> list[GraphKey]:
    """Largest first."""
    keys: set[GraphKey] = set()
    budget = min(capacity.max_step_tokens, capacity.draft_token_budget)
    for query_len in range(1, capacity.max_drafts + 2):
        most = min(capacity.num_slots, budget // query_len if query_len > 1 else capacity.max_step_tokens)
        # The loop verifies a longer draft whenever it can afford to, so smaller batches are rare.
        fewest = 0 if query_len > capacity.max_drafts else min(most, budget // (query_len + 1)) // 2
        counts = *DECODES, *range(384, most, 128), most
        keys |= {GraphKey(count, query_len) for count in counts if fewest < count <= most}
    return _largest_first(keys)


def mixed_keys(capacity: Capacity, launch_bound_tokens: int) -> list[GraphKey]:
    """Largest first. Beyond `launch_bound_tokens`, the GPU outlasts a step's launches."""
    budget, longest = min(capacity.max_step_tokens, capacity.draft_token_budget), capacity.max_drafts + 1
    sizes: dict[tuple[int, int], tuple[int, ...]] = {}  # by decodes and their query length
    for query_len in range(2, longest + 1):
        decodes = min(budget // query_len, capacity.num_slots)
        if decodes and (query_len == longest or budget // (query_len + 1) < decodes):
            sizes[decodes, query_len] = MIXED_TOKENS if query_len == longest else SHORT_DRAFT_TOKENS
    drafting = max((decodes for decodes, _ in sizes), default=0)
    for decodes in {min(count, capacity.num_slots) for count in MIXED_DECODES}:
        if decodes > drafting or not decodes:
            sizes[decodes, 1 if decodes else longest] = MIXED_TOKENS
    large = tuple(tokens for tokens in LARGE_MIXED_TOKENS if tokens <= launch_bound_tokens)
    for kind in {max(sizes), max(sizes, key=lambda kind: kind[::-1])}:
        sizes[kind] += large
    keys = {
        GraphKey(decodes, query_len, tokens - decodes * query_len)
        for (decodes, query_len), counts in sizes.items()
        for tokens in counts
        if tokens <= capacity.max_step_tokens
    }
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
    """They are apart so that grammar masks can be made while the model runs."""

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
