"""Which steps have graphs, and that padding for them changes nothing."""

from itertools import product

import pytest
import torch

from moeserve.engine.draft_lengths import DraftLengths
from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.runner.graphs import decode_keys, mixed_keys
from moeserve.ipc.protocol import SamplingParams
from moeserve.layers.caches import PagedPool
from moeserve.layers.decoder import DecoderOutput
from moeserve.models.base import DraftHead, Model, ModelConfig
from moeserve.scheduler.plan import Capacity
from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.formats.paging import padded_context
from tests.support.graphs import counting_replays, pretend_graphs
from tests.support.offline import Offline
from tests.support.runners import random_prompt, runner_for, toy_runner

VOCAB = 7


def mix(batch, cache, values, page_size):
    """Store `values`, and give each token a weighted sum over its context, by the device's lengths."""
    cache.view(-1)[batch.cache_rows] = values
    runs, sums = [], torch.full((len(values), 1), torch.nan)
    if decodes := batch.decodes:
        ends = decodes.width * torch.arange(len(decodes.slots) + 1)
        runs += zip(decodes.slots, decodes.lengths, ends, ends[1:], strict=False)
    if chunks := batch.chunks:
        assert chunks.tokens == range(chunks.starts[0], len(values))
        assert chunks.lengths.max() <= chunks.max_context
        assert sum(map(padded_context, chunks.lengths)) <= chunks.total_context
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

    def decoder(self, embedded, batch, taps):
        return DecoderOutput(self(None, embedded, batch), embedded, taps)

    def __call__(self, hidden, embedded, batch):
        return mix(batch, batch.caches[self.cache], embedded.float(), self.page_size)

    decoder.sliding = None

    def logits(self, hidden):
        return (hidden * torch.arange(1, VOCAB + 1)).sin()

    def build_draft_head(self, build):
        return Summing(None, build / "head")


def varied_sampling(seed):
    return SamplingParams(
        3 + seed % 11,
        seed,
        logprobs=None if seed % 27 else 1,
        prompt_logprobs=None if seed % 4 else 1,
        presence_penalty=0.0 if seed % 3 else 1.5,
        logit_bias={} if seed % 5 else {seed % VOCAB: 2.0},
    )


@pytest.mark.parametrize("method", [None, "ngram", "mtp"])
def test_padded_replays_equal_unpadded_steps(tmp_path, method):
    drafts = method and f'{{"method": "{method}", "num_speculative_tokens": 2}}'
    flags = "--max-num-seqs 20 --draft-token-budget 32 --max-num-batched-tokens 200"
    runner = toy_runner(tmp_path, Summing, VOCAB, flags, drafts)
    prompts = [random_prompt(1 + seed * 37 % 150, seed, VOCAB) for seed in range(30)]

    def replies():
        engine = Offline(runner, max_step_tokens=200, draft_token_budget=32)
        return engine.generate(prompts, [varied_sampling(seed) for seed in range(30)])

    keys = decode_keys(runner.capacity) + mixed_keys(runner.capacity, 0)
    with pretend_graphs(runner, keys), counting_replays(runner) as replays:
        replayed = replies()
    assert replayed == replies()
    kinds = {(key.decodes > 0, key.chunk_tokens > 0, phase) for key, phase in replays}
    phases = ["forward", "sample_adjusted"] + ["draft"] * bool(method)
    assert kinds >= {(True, mixed, phase) for mixed in (False, True) for phase in phases}
    assert (False, True, "forward") in kinds
    assert any(key.tokens > 200 for key, _ in replays)


@pytest.mark.parametrize("budget", [100, 128, 1000, 2048])
def test_a_small_budget_has_a_graph_for_its_fullest_steps(budget):
    keys = mixed_keys(Capacity(64, 1, 64, 9999, budget), 0)
    for decodes in range(65):  # another rank may have none, and the whole budget for its prompts
        assert any(key.decodes >= decodes and key.chunk_tokens >= budget for key in keys)


def test_masks_find_their_rows_among_the_padding(checkpoint):
    runner, tokenizer = runner_for(checkpoint.folder), checkpoint.folder / "tokenizer.json"
    samplings = [SamplingParams(9, seed, grammar=f"start: /[{seed}-7]+/") for seed in range(4)]

    def replies():
        engine = Offline(runner, max_step_tokens=24, tokenizer_file=tokenizer)
        return [r.token_ids for r in engine.generate([random_prompt(20, n) for n in range(4)], samplings)]

    expected = replies()
    with pretend_graphs(runner, [GraphKey(6, 1, 30)]), counting_replays(runner) as replays:
        assert replies() == expected
    assert replays


def test_a_step_beyond_a_kernels_declared_limit_takes_no_graph(tmp_path):
    runner = toy_runner(tmp_path, Summing, VOCAB)
    runner._batches._limits = [GraphLimit(chunk_tokens=64, cached_tokens=28)]
    with pretend_graphs(runner, [GraphKey(0, 1, 100)]), counting_replays(runner) as replays:
        Offline(runner, max_step_tokens=100).generate([random_prompt(200, 0, VOCAB)], SamplingParams(1))
    assert replays[GraphKey(0, 1, 100), "forward"] == 1  # the second chunk's context is too long


@pytest.mark.parametrize(("slots", "drafts"), [(1024, 0), (1000, 3), (5, 2), (1, 15), (256, 5)])
def test_every_step_that_the_loop_plans_has_a_near_graph(slots, drafts):
    capacity = Capacity(64, 1, slots, 9999, 8192, max_drafts=drafts, draft_token_budget=1024)
    decoding, mixed = decode_keys(capacity), mixed_keys(capacity, 3000)
    assert len(decoding) < 70
    assert len(mixed) < 60
    assert max(key.tokens for key in mixed) == 2560
    for running, length in product(range(1, slots + 1), capacity.draft_lengths):
        if length <= DraftLengths(capacity, 1024).longest(running):
            alike = [
                key for key in decoding + mixed if key.query_len == 1 + length and key.decodes >= running
            ]
            assert min(key.decodes for key in alike if not key.chunk_tokens) < 2 * running
            assert running > 256 or any(key.chunk_tokens >= (1024 if length else 1700) for key in alike)
