"""Snapshots that the layers save from inside a chunk, for every kind of slot pool."""

from unittest.mock import patch

import pytest
import torch

from moeserve.engine.runner.drafts import HeadDrafter
from tests.support.draft_heads import HEADS
from tests.support.offline import Offline
from tests.support.qwen import write_hybrid
from tests.support.runners import EXACT, greedy, random_prompt, runner_for


def served(engine, prompt, tokens=1):
    """The hit, and in one row the logprobs and the first draft's logits."""
    seen, choose = [], HeadDrafter._choose

    def recording(drafter, logits, *rest):
        seen.append(logits.flatten().clone())
        return choose(drafter, logits, *rest)

    with patch.object(HeadDrafter, "_choose", recording):
        (reply,) = engine.generate([prompt], greedy(tokens, logprobs=20))
    logprobs = torch.tensor([entry.top_logprobs for entry in reply.logprobs])
    return reply.cached_tokens, torch.cat((logprobs.flatten(), seen[0]))


@pytest.mark.parametrize("family", ["V4.1 DSpark", "Flash-Next", "V4"])
def test_a_hit_continues_as_if_its_prefix_were_computed(tmp_path, family):
    headed = HEADS[family]().save(tmp_path)
    flags = "--max-model-len 600 --max-num-batched-tokens 600"
    runner = runner_for(headed.folder, flags, drafts=headed.speculative_config)
    page = runner.capacity.page_size
    # The cut is in the step's first half, and then in its second.
    for pages, in_halves in (1, False), (1, True), (2, True):
        prompt, runner._batches._overlap_tokens = random_prompt((pages + 1) * page + 9), None
        resumed = prompt[: pages * page + 5]
        tokens = 12 if family == "V4" and not in_halves else 1  # to choose the entry that spans the cut
        _, expected = served(Offline(runner, prefix_caching=False), resumed, tokens)
        engine, runner._batches._overlap_tokens = Offline(runner), 1 if in_halves else None
        for stack in runner.pools.snapshots:
            stack.rows.fill_(255)
        served(engine, prompt)
        runner._batches._overlap_tokens = None
        cached, actual = served(engine, resumed, tokens)
        assert cached == pages * page
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_a_recurrent_model_runs_with_no_room_for_snapshots(tmp_path):
    checkpoint, prompt = write_hybrid(tmp_path, "qwen3_5_moe_text"), random_prompt(20)
    runner = runner_for(tmp_path, f"{EXACT} --no-enable-prefix-caching")
    assert runner.capacity.num_snapshots == 0
    (reply,) = Offline(runner, prefix_caching=False).generate([prompt], greedy(2))
    assert reply.token_ids == checkpoint.greedy(prompt, 2)
