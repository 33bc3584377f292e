"""Padding and replay without a GPU: a pretend graph repeats its work on the tensors it was captured with."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch

from moeserve.engine.runner import graphs
from moeserve.engine.runner.sizes import decode_sizes, mixed_sizes
from moeserve.ipc.protocol import SamplingParams
from moeserve.layers.caches import PagedPool
from moeserve.layers.decoder import DecoderOutput
from moeserve.models.base import DraftHead, Model, ModelConfig
from moeserve.scheduler.plan import Capacity
from tests.support.offline import Offline
from tests.support.runners import random_prompt, toy_runner

VOCAB = 7


def overwrite(old, new):
    if isinstance(old, torch.Tensor):
        old.copy_(new)
    elif dataclasses.is_dataclass(old):
        overwrite(tuple(vars(old).values()), tuple(vars(new).values()))
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            overwrite(*pair)


class PretendGraph:
    def __init__(self, work, pool):
        self.work, self.output, self.replays = work, work(), -1

    def __call__(self):
        self.replays += 1
        overwrite(self.output, self.work())
        return self.output


def mix(batch, cache, values, page_size):
    """Store `values`, and give each token a weighted sum over its context, by the device's lengths."""
    cache.view(-1)[batch.cache_rows] = values
    runs, sums = [], torch.full((len(values), 1), torch.nan)
    if decodes := batch.decodes:
        ends = decodes.width * torch.arange(len(decodes.slots) + 1)
        runs += zip(decodes.slots, decodes.lengths, ends, ends[1:], strict=False)
    if chunks := batch.chunks:
        assert chunks.tokens == range(chunks.starts[0], len(values))
        runs += zip(chunks.slots, chunks.lengths, chunks.starts, chunks.starts[1:], strict=False)
    for slot, length, start, end in runs:
        if slot:
            context = cache[batch.page_table[slot, : -(-length // page_size)]].flatten()[:length]
            sums[start:end, 0] = (context * (torch.arange(length) % 5 + 1)).cumsum(0)[start - end :] % 101
    return sums


class Summing(Model, DraftHead):
    config_class = ModelConfig

    def __init__(self, config, build):
        self.page_size = build.page_size
        self.cache = build.declare(PagedPool(build.name("rows"), (build.page_size,), torch.float32))

    def embed(self, token_ids):
        return token_ids

    def decoder(self, embedded, batch):
        return DecoderOutput(self(embedded, batch))

    def __call__(self, hidden, batch):
        return mix(batch, batch.caches[self.cache], batch.token_ids.float(), self.page_size)

    def logits(self, hidden):
        return (hidden * torch.arange(1, VOCAB + 1)).sin()

    def build_draft_head(self, build):
        return Summing(None, build / "head")


@pytest.fixture(autouse=True)
def pretend_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "Graph", PretendGraph)
    monkeypatch.setattr(graphs, "_capturing", nullcontext)


def all_sizes(capacity):
    return decode_sizes(capacity, 32) + mixed_sizes(capacity, 32)


@pytest.mark.parametrize("method", [None, "ngram", "mtp"])
def test_padded_replays_equal_unpadded_steps(tmp_path, method):
    drafts = method and f'{{"method": "{method}", "num_speculative_tokens": 2}}'
    eager, replaying = (toy_runner(tmp_path, Summing, VOCAB, "--max-num-seqs 20", drafts) for _ in range(2))
    replaying.capture_graphs(all_sizes(replaying.capacity))
    prompts = [random_prompt(1 + seed * 37 % 150, seed, VOCAB) for seed in range(30)]
    samplings = [
        SamplingParams(
            3 + seed % 11, seed, logprobs=None if seed % 9 else 1, prompt_logprobs=None if seed % 4 else 1
        )
        for seed in range(30)
    ]
    expected, actual = (
        Offline(runner, max_step_tokens=200, draft_token_budget=32).generate(prompts, samplings)
        for runner in (eager, replaying)
    )
    assert actual == expected
    replayed = [size for size, step in replaying.graphs.items() if step.compute.replays]
    assert {(size.decodes > 0, size.chunk_tokens > 0) for size in replayed} == {(0, 1), (1, 1), (1, 0)}


@pytest.mark.parametrize(("slots", "drafts"), [(1024, 0), (1000, 3), (5, 2), (1, 15)])
def test_every_step_of_decodes_that_the_loop_plans_has_a_near_graph(slots, drafts):
    sizes = decode_sizes(Capacity(64, 1, slots, 99, 8192, max_drafts=drafts), draft_budget=128)
    assert len(sizes) < 50
    for running in range(1, slots + 1):
        width = max(1, min(drafts + 1, 128 // running))
        assert (
            min(size.decodes for size in sizes if size.width == width and size.decodes >= running)
            < 2 * running
        )
