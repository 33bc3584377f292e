"""A model whose only memory is a recurrent state in a slot pool."""

import pytest
import torch

from moeserve.layers.caches import PagedPool, SlotPool
from moeserve.layers.decoder import DecoderOutput
from moeserve.models.base import Model, ModelConfig
from tests.support.offline import Offline, every_way
from tests.support.runners import greedy, random_prompt, toy_runner

VOCAB, MODULUS = 6, 1009


def advance(state, token):
    return (state * 31 + token + 1) % MODULUS


def continuation(prompt, count):
    tokens, state = list(prompt), 0
    for position in range(len(prompt) + count - 1):
        state = advance(state, tokens[position])
        if position == len(tokens) - 1:
            tokens.append(state % 2)
    return tokens[len(prompt) :]


class Recurrent(Model):
    """It keeps a version of its state for each draft, by position, so a rejected draft costs nothing."""

    config_class = ModelConfig

    def __init__(self, config, build):
        self.versions = build.max_drafts + 1
        self.state = build.declare(SlotPool("state", (self.versions,), torch.int32))
        build.declare(PagedPool("rows", (build.page_size,), torch.float32))

    def embed(self, token_ids):
        return token_ids

    def decoder(self, embedded, batch, taps):
        states, hidden = batch.caches[self.state], torch.zeros(len(batch.token_ids), 1)
        cuts = {}  # snapshots, by the last token that they cover
        if (chunks := batch.chunks) and chunks.cuts is not None:
            by_chunk = zip(chunks.starts.tolist(), chunks.cuts.tolist(), strict=False)
            cuts = {start + cut - 1: snapshot for start, (snapshot, cut) in by_chunk if cut}
        for span in batch.spans():
            for index in range(span.tokens.start, span.tokens.stop):
                position = int(batch.positions[index])
                state = advance(
                    int(states[span.slot, (position - 1) % self.versions]), int(batch.token_ids[index])
                )
                states[span.slot, position % self.versions] = hidden[index] = state
                if index in cuts:
                    batch.snapshots[self.state][cuts[index]] = states[span.slot]
        return DecoderOutput(hidden, hidden, taps)

    decoder.sliding = None

    def logits(self, hidden):
        return (hidden % 2 == torch.arange(VOCAB)).float()


@pytest.mark.parametrize("drafts", [None, '{"method": "ngram", "num_speculative_tokens": 3}'])
def test_slots_are_cleared_saved_and_restored(tmp_path, drafts):
    runner = toy_runner(tmp_path, Recurrent, VOCAB, drafts=drafts)
    prompt = random_prompt(53, vocab_size=VOCAB)
    for way, reply in every_way(runner, prompt, greedy(40)).items():
        assert reply.token_ids == continuation(prompt, 40), way

    engine = Offline(runner, max_step_tokens=40)
    prompts = [prompt[: 17 + 3 * i] + [i % VOCAB] * i for i in range(12)] * 2
    replies = engine.generate(prompts, greedy(20))
    assert [reply.token_ids for reply in replies] == [continuation(each, 20) for each in prompts]
    assert sum(reply.cached_tokens > 0 for reply in replies) > 8


def test_slots_and_snapshots_share_the_budget_with_pages(tmp_path):
    capacity = toy_runner(tmp_path, Recurrent, VOCAB, "--kv-cache-memory-bytes 40").capacity
    assert (capacity.has_slot_state, capacity.num_slots, capacity.num_snapshots) == (True, 4, 1)
